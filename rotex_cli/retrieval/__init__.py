"""Nearest-neighbor search over stored descriptors."""
