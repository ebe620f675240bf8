"""Descriptor extraction from image files."""
