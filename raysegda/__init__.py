"""Domain-adaptive semantic segmentation on Ray. The public functions are in `raysegda.api`."""
