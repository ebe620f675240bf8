"""Read-only access to an open index."""
