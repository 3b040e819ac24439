# DAFormer with masked image consistency (Hoyer et al., 2023).
base: daformer
mic.weight: 1
