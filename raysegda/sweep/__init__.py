"""Search spaces, scheduling with Ray Tune, tables and reports."""
