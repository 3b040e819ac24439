# Both papers' settings in one loop: PRN with DTU and TCR, which neither paper tried.
base: [prn, gta-cityscapes]
settings:
  teacher.update: dtu
  teacher.gamma: 0.98  # once in about 20 steps, this follows as closely as PRN's 0.999 each step
space:
  contrast.weight: {low: 0.01, high: 1, log: true}   # λ1
  prn.source_weight: {low: 1, high: 100, log: true}  # λ2
  prn.threshold: {low: 0.5, high: 0.99}              # τ2
  teacher.max_interval: [10, 30, 50]                 # M
  tcr.keep: [0.3, 0.4, 0.5, 0.6]                     # C
  tcr.interval: [2000, 3000, 4000, 5000]             # I
samples: 48
search: optuna
asha: {reduction: 2, rungs: 3}
