# PRN's three loss settings on a CPU, on a frozen DINOv2.
#   raysegda sweep laptop data.source=DIR data.target=DIR data.val=DIR --out DIR
base: [prn, laptop]
settings:
  plan.minutes: 4     # fewer images, so that the trials get most of the time
  train.steps: 480
  teacher.start: 0.4  # PRN acts from here on, so the settings share the steps before
space:
  contrast.weight: [0.1, 0.01, 0.3]  # λ1
  prn.source_weight: [25, 1]         # λ2
  prn.threshold: [0.968, 0.5]        # τ2
asha: {reduction: 2, rungs: 1}       # judged at half of the steps
