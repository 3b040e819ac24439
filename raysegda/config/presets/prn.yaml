# DAFormer with pseudo-label self-refinement, pixel contrast and Fourier adaptation
# (Zhao et al., 2024).
base: daformer
prn.enabled: true
contrast.weight: 0.1
fourier.enabled: true
