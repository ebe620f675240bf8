"""Result rows as tables, TSV, CSV, JSON lines and HTML pages. Nothing here prints."""
