"""Image discovery, decoding, masking and resampling."""
