"""The step, the loop and checkpoints. Runs without Ray or MLflow."""
