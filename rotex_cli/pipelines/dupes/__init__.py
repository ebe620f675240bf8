"""The `dupes` command. `pipeline.find_duplicates` runs these steps in order:

1. `pairs`: shortlist image pairs by their stored tiles, and register each pair.
   `registration.matching.register_pair` decides whether two images match at all.
2. `comparison`: compare matching images at full resolution.
   `comparison.copies.ImageComparison.is_copy` decides whether one is a copy of the other.
3. `groups`: choose each group's original, and compare every member with it.
4. `moves`: optionally move the redundant files.
"""
