# Trains all of DINOv2-S on a CPU, in about half an hour. Goes after a method, on any dataset.
base: laptop
model: {encoder: dinov2_small, head: mlp, tune: all}
data.crop: 224
train.steps: 1500
feature_distance.weight: 0  # the encoder's low rate already keeps its features
