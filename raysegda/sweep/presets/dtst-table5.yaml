# TCR's share of donors against its interval, on GTA→Cityscapes.
base: [dtst, gta-cityscapes]
settings: {model.init: 'source:dg'}
seeds: [0, 1, 2]
sources:
  dg: {base: dtst-source, settings: {dsu.probability: 0.5}}
space:
  tcr.keep: [0.3, 0.4, 0.5, 0.6]           # C
  tcr.interval: [2000, 3000, 4000, 5000]   # I
published:
  source: the DT-ST authors' slides, Table 5
  figures:
    - {tcr.keep: 0.3, tcr.interval: 2000, miou: 54.1}
    - {tcr.keep: 0.3, tcr.interval: 3000, miou: 54.2}
    - {tcr.keep: 0.3, tcr.interval: 4000, miou: 54.3}
    - {tcr.keep: 0.3, tcr.interval: 5000, miou: 54.1}
    - {tcr.keep: 0.4, tcr.interval: 2000, miou: 54.3}
    - {tcr.keep: 0.4, tcr.interval: 3000, miou: 54.5}
    - {tcr.keep: 0.4, tcr.interval: 4000, miou: 54.6}
    - {tcr.keep: 0.4, tcr.interval: 5000, miou: 54.8}
    - {tcr.keep: 0.5, tcr.interval: 2000, miou: 54.8}
    - {tcr.keep: 0.5, tcr.interval: 3000, miou: 55.2}
    - {tcr.keep: 0.5, tcr.interval: 4000, miou: 55.5}
    - {tcr.keep: 0.5, tcr.interval: 5000, miou: 55.1}
    - {tcr.keep: 0.6, tcr.interval: 2000, miou: 54.8}
    - {tcr.keep: 0.6, tcr.interval: 3000, miou: 55.1}
    - {tcr.keep: 0.6, tcr.interval: 4000, miou: 55.3}
    - {tcr.keep: 0.6, tcr.interval: 5000, miou: 55.2}
