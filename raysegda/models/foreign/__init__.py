"""Other libraries' networks. Each is converted to a model file of ours, and can be written back."""
