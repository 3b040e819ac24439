"""The run directory, and what settles and checks a run before its first step."""
