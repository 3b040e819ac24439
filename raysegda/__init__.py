"""Domain-adaptive semantic segmentation on Ray. The functions are in `raysegda.api`."""

import os

# Torch then asks Linux for huge pages. Without them, page faults take a fifth of a CPU step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
