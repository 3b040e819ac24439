# PRN's ablation on SYNTHIA→Cityscapes.
base: [prn, synthia-cityscapes]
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
  source: the PRN paper's Table 6
  figures:
    - {variant: 1 source only, miou: 46.5}
    - {variant: 2 self-training, miou: 60.9}
    - {variant: 3 label refinement, miou: 61.7}
    - {variant: 4 noise mask, miou: 62.1}
    - {variant: 5 contrast without R, miou: 62.2}
    - {variant: 6 contrast with R, miou: 62.5}
    - {variant: 7 Fourier adaptation, miou: 63.1}
    - {variant: 8 everything, miou: 63.3}
