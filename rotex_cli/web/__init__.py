"""`rotex serve`: the Python API over HTTP, and a page that uses it."""
