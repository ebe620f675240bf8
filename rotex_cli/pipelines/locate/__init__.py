"""The `locate` command."""
