"""The `regions` method: which material lies where in an image, for `find` and `segment`."""
