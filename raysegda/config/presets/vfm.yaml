# VFM-UDA++ (Englert and Dubbelman, 2025), from its config for GTA to Cityscapes, on a global
# batch of 8. docs/methods.md lists what differs.
model: {encoder: dinov2_large, head: mlp, tune: all}
data: {crop: 1024, batch: 2}
train: {steps: 40000, groups: 4}
optim: {lr: 2.83e-6, head_lr_factor: 10, layer_decay: 0.9, weight_decay: 0.01}  # 1e-6 · √8
source.strong_colour: true
rare_class: {enabled: true, temperature: 0.05}
teacher: {enabled: true, momentum: 0.999, flip: true}
pseudo: {threshold: 0.968, ignore_margins: true}
mic: {weight: 1, ratio: 0.7, patch: 64}
feature_loss: {weight: 0.1, encoder: dinov2_large}
