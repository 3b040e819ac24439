# The sweep that `raysegda demo` runs: a tiny network from random weights, on generated scenes.
base: [prn, laptop]
settings:
  model.encoder: test_resnet
  model.pretrained: false
  model.width: 32
  feature_distance.weight: 0  # there are no pretrained features to stay close to
  data.crop: 96
  data.source_size: null
  data.target_size: null
  optim.lr: 2e-3
  optim.head_lr_factor: 3
  optim.warmup: 0.1
  teacher.momentum: 0.95
  train.steps: 300
  train.evaluate_every: 50
baseline: source-only
space:
  contrast.weight: [0.1, 3.0]
  prn.source_weight: [25, 0.1]
asha: {reduction: 2, rungs: 1}
