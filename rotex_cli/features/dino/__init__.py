"""DINOv2 (Oquab et al., 2023), run in numpy from its published weights."""
