"""The `texture` method: one learned descriptor for each level of an image pyramid."""
