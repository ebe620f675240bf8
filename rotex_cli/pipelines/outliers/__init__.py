"""`outliers`: scores images against good references, and boxes their defects."""
