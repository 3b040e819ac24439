# A small network learns what teacher.model predicts on the target. `raysegda distill` runs this,
# with the encoder, frame and crop chosen for the teacher.
source: {enabled: false, scale: [0.75, 1.35]}
teacher: {enabled: true, update: fixed}
model: {encoder: mobilenetv3_large_100.ra_in1k, head: mlp, width: 64}
data: {crop: 192, batch: 4, oversample: 0.5}
loss.balance: 0.35
pseudo.threshold: 0
mix: {jitter: 0.25, blur: 0}
optim: {lr: 1e-3, head_lr_factor: 8}
# These networks are slower in bf16 on a CPU.
train: {steps: 1200, precision: fp32, checkpoint_every: 250, evaluate_every: 1200}
