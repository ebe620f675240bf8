"""Models that are fitted to a collection's stored descriptors and labels."""
