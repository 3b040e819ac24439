# Sized for a CPU: a frozen DINOv2 with a light head, and the rest planned from the data.
# Goes after a method, on any dataset.
plan.minutes: 5
model: {encoder: auto, head: auto, width: auto}
data: {crop: auto, batch: auto, source_size: auto, target_size: auto}
optim.head_lr_factor: auto
train.steps: 1000
train.checkpoint_every: 250
train.evaluate_every: auto
# The teacher must catch up within a run that is 20 to 40 times shorter.
teacher.momentum: 0.99
teacher.gamma: 0.95
contrast.samples: 256
