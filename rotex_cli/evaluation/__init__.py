"""Accuracy and retrieval metrics of methods on a collection."""
