"""The filter bank, local features and weights shared by `texture`, `tiles` and `regions`."""
