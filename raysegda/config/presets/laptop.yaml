# A small model and small crops for a CPU. Goes after a method, on any dataset.
model.encoder: resnet18.a1_in1k
model.head: mlp
model.width: 64
data.crop: 192
data.batch: 2
data.source_size: [576, 288]
data.target_size: [576, 288]
train.steps: 1000
train.checkpoint_every: 250
train.evaluate_every: auto
# The teacher must catch up within a run that is 20 to 40 times shorter.
teacher.momentum: 0.99
teacher.gamma: 0.95
contrast.samples: 256
