"""Paths, atomic files, locks and the cache, on a disk or in an object store."""
