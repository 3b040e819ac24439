"""The baselines: each method written as its reference code works, in plain fp32 PyTorch."""
