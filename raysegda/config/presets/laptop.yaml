# A small model and small crops for a CPU. Goes after a method, on any dataset.
model.encoder: resnet18.a1_in1k
model.head: mlp
model.width: 64
data.crop: 160
data.source_size: [384, 192]
data.target_size: [384, 192]
train.steps: 1200
train.checkpoint_every: 300
train.evaluate_every: auto
teacher.momentum: 0.99
contrast.samples: 256
