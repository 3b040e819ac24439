# PRN's ablation on Cityscapes→Dark Zurich.
base: [prn, cityscapes-darkzurich]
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
published:
  source: the PRN paper's Table 5, on Dark Zurich's withheld test labels, which do not compare with validation scores
  figures:
    - {variant: 1 source only, miou: 37.5}
    - {variant: 2 self-training, miou: 51.2}
    - {variant: 3 label refinement, miou: 54.9}
    - {variant: 4 noise mask, miou: 55.8}
    - {variant: 5 contrast without R, miou: 55.3}
    - {variant: 6 contrast with R, miou: 56.5}
    - {variant: 7 Fourier adaptation, miou: 58.0}
    - {variant: 8 everything, miou: 58.4}
