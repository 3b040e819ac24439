# PRN's ablation on GTA→Cityscapes.
base: [prn, gta-cityscapes]
seeds: [0, 1, 2]
variants:
  1 source only: {base: source-only}
  2 self-training: {settings: {prn.enabled: false, contrast.weight: 0, fourier.enabled: false}}
  3 label refinement: {settings: {prn.noise_mask: false, contrast.weight: 0, fourier.enabled: false}}
  4 noise mask: {settings: {contrast.weight: 0, fourier.enabled: false}}
  5 contrast without R: {settings: {contrast.refined: false, fourier.enabled: false}}
  6 contrast with R: {settings: {fourier.enabled: false}}
  7 Fourier adaptation: {settings: {contrast.weight: 0}}
  8 everything: {}
  9 row 4 with HRDA: {base: hrda, settings: {contrast.weight: 0, fourier.enabled: false}}
  10 row 6 with HRDA: {base: hrda, settings: {fourier.enabled: false}}
  11 row 7 with HRDA: {base: hrda, settings: {contrast.weight: 0}}
  12 everything with HRDA: {base: hrda}
published:
  source: the PRN paper's Table 3
  figures:
    - {variant: 1 source only, miou: 45.6}
    - {variant: 2 self-training, miou: 68.3}
    - {variant: 3 label refinement, miou: 69.7}
    - {variant: 4 noise mask, miou: 70.1}
    - {variant: 5 contrast without R, miou: 70.1}
    - {variant: 6 contrast with R, miou: 70.5}
    - {variant: 7 Fourier adaptation, miou: 70.8}
    - {variant: 8 everything, miou: 71.3}
    - {variant: 9 row 4 with HRDA, miou: 74.3}
    - {variant: 10 row 6 with HRDA, miou: 74.6}
    - {variant: 11 row 7 with HRDA, miou: 74.8}
    - {variant: 12 everything with HRDA, miou: 75.0}
