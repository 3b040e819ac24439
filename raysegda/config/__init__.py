"""Typed settings and presets. Nothing here imports torch, so a typo is reported at once."""
