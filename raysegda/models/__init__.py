"""Encoders, heads and the files that hold their weights."""
