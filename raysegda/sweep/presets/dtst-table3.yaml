# DT-ST's main comparison on GTA→C-Driving, with VGG-16. The score pools all four conditions;
# `raysegda evaluate` and MLflow have each one's.
base: [dtst, gta-cdriving]
settings: {model.init: 'source:vgg'}
seeds: [0, 1, 2]
sources:
  vgg: {base: dtst-source, settings: {model.encoder: vgg16_deeplab}}
published:
  source: the DT-ST authors' slides, Table 3 (C+O)
  figures:
    - {variant: source model, miou: 21.0}
    - {miou: 31.3}
