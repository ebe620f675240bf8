"""Image registration: estimate the transform between two images and verify it on their pixels.

`matching.register_pair` decides whether two images match, for both `locate` and `dupes`.
"""
