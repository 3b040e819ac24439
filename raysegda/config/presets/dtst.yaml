# Source-free adaptation of model.init, with DTU and TCR (Zhao et al., 2023).
source.enabled: false
model.frozen_norm: true
data.batch: 4
train.steps: 20000
optim: {kind: sgd, weight_decay: 5e-4, warmup: 0, power: 0.9, horizon: 3.125}
teacher: {enabled: true, update: dtu, is_result: true}
pseudo: {rule: adaptive, negative_weight: 0.5}
strong_view.enabled: true
tcr.keep: 0.5
