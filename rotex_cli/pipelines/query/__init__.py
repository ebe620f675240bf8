"""The `query` command."""
