# The source model that DT-ST starts from. Add dsu.probability=0.5 for its "DG" model.
model:
  encoder: resnet101.tv_in1k
  head: deeplabv2
  align_corners: true
  frozen_norm: true
source.recipe: dtst  # its crop, batch, scales, greyscale and scoring size, by benchmark
data.max_class_share: 1
rare_class: {enabled: true, temperature: 1, min_crop_pixels: 0}  # classes about equally often
train.steps: 20000
optim: {kind: sgd, lr: 5e-4, weight_decay: 5e-4, warmup: 0, power: 0.9, horizon: 1.5625}
