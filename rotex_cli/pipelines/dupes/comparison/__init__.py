"""Comparison of two registered images at full resolution and native bit depth."""
