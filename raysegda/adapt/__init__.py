"""`adapt`: from two folders to a small sweep, and to the choice between its models."""
