# PRN's three loss settings on a CPU: 25 to 40 minutes on 2 cores.
#   raysegda sweep sweeps/laptop.yaml data.source=DIR data.target=DIR data.val=DIR --out DIR
base: [prn, laptop]
space:
  contrast.weight: [0.1, 0.01, 0.3]  # λ1
  prn.source_weight: [25, 1]         # λ2
  prn.threshold: [0.968, 0.5]        # τ2, which acts only during warm-up
asha: {reduction: 2, rungs: 2}       # judged at a quarter and at half of the steps
