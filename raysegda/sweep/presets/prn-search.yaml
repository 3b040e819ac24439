# A search over PRN's loss settings.
base: [prn, gta-cityscapes]
space:
  contrast.weight: {low: 0.01, high: 1, log: true}   # λ1
  prn.source_weight: {low: 1, high: 100, log: true}  # λ2
  prn.threshold: {low: 0.5, high: 0.99}              # τ2
samples: 27
search: optuna
asha: {reduction: 3, rungs: 2}
