"""The step, the optimiser, checkpoints and evaluation. Runs without Ray or MLflow."""
