"""Evaluating and predicting with a trained model."""
