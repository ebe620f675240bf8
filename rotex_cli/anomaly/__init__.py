"""Surface defect detection, for `outliers`. `detector.py` shows how a region is scored.

area           which pixels are inspected: the frame, or the material without its backdrop
surface        those pixels, and their grid of cells
descriptors    cell descriptors from the filter bank, and from DINOv2
memory_bank    evidence 1: distance to the nearest reference descriptor (PatchCore)
self_contrast  evidence 2: what the image's own power spectrum does not predict
calibration    puts each kind of evidence on the scale of the references
near_copies    keeps a copy of an image from being its reference
defects        score map to boxes
"""
