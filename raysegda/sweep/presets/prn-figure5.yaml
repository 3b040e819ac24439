# The weight of PRN's target losses, without contrast and Fourier adaptation.
# The paper's text gives two points of its curve. The other weights are our choice.
base: [prn, cityscapes-darkzurich]
settings: {contrast.weight: 0, fourier.enabled: false}
seeds: [0, 1, 2]
space:
  prn.target_weight: [0, 0.5, 1, 2, 5]
published:
  source: the PRN paper's Figure 5, on Dark Zurich's withheld test labels, which do not compare with validation scores
  figures:
    - {prn.target_weight: 0, miou: 53.3}
    - {prn.target_weight: 1, miou: 55.8}
