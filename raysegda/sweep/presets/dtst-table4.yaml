# DT-ST's ablation on GTA→Cityscapes, from both source models. The slides' ticks are ambiguous
# for the three rows before the last, and the last row's 52.1 is from Table 1.
base: [dtst, gta-cityscapes]
seeds: [0, 1, 2]
sources:
  original: {base: dtst-source}
  dg: {base: dtst-source, settings: {dsu.probability: 0.5}}
space:
  model.init: ['source:original', 'source:dg']
variants:
  Base: {settings: {teacher.update: interval, tcr.keep: 0}}
  DTU-E: {settings: {teacher.score: entropy, tcr.keep: 0}}
  DTU-SND: {settings: {tcr.keep: 0}}
  TCR-Prob: {settings: {teacher.update: interval, tcr.rank: entropy}}
  TCR: {settings: {teacher.update: interval}}
  DTU-SND with TCR-Prob: {settings: {tcr.rank: entropy}}
  DTU-SND with TCR: {}
published:
  source: the DT-ST authors' slides, Table 4
  figures:
    - {variant: source model, model.init: 'source:original', miou: 36.8}
    - {variant: source model, model.init: 'source:dg', miou: 43.3}
    - {variant: Base, model.init: 'source:original', miou: 46.2}
    - {variant: Base, model.init: 'source:dg', miou: 50.7}
    - {variant: DTU-E, model.init: 'source:original', miou: 47.2}
    - {variant: DTU-E, model.init: 'source:dg', miou: 51.3}
    - {variant: DTU-SND, model.init: 'source:original', miou: 47.8}
    - {variant: DTU-SND, model.init: 'source:dg', miou: 52.7}
    - {variant: TCR-Prob, model.init: 'source:original', miou: 49.3}
    - {variant: TCR-Prob, model.init: 'source:dg', miou: 52.8}
    - {variant: TCR, model.init: 'source:original', miou: 50.6}
    - {variant: TCR, model.init: 'source:dg', miou: 54.4}
    - {variant: DTU-SND with TCR-Prob, model.init: 'source:original', miou: 50.2}
    - {variant: DTU-SND with TCR-Prob, model.init: 'source:dg', miou: 53.8}
    - {variant: DTU-SND with TCR, model.init: 'source:original', miou: 52.1}
    - {variant: DTU-SND with TCR, model.init: 'source:dg', miou: 55.4}
