# A context and a detail scale, fused by learned attention (Hoyer et al., 2022).
# Doubles the automatic crop and frame sizes.
model.hrda: true
