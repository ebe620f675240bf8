"""The `tiles` method: local descriptors for `locate` and `dupes`."""
