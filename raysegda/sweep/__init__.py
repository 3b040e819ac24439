"""Sweeps: from a file to Ray Tune trials, each the runs of one setting's seeds."""
