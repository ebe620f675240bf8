"""Measurements of speed, accuracy and durability. `docs/results/` says how to run them."""
