# Fixed teacher intervals against DTU, without TCR: see the report's learning curves.
# The figure gives no numbers. Those below are the same settings' rows in Table 4.
base: [dtst, gta-cityscapes]
settings: {model.init: 'source:original', tcr.keep: 0}
seeds: [0, 1, 2]
sources:
  original: {base: dtst-source}
variants:
  every 6 steps: {settings: {teacher.update: interval, teacher.interval: 6}}
  every 12 steps: {settings: {teacher.update: interval, teacher.interval: 12}}
  every 24 steps: {settings: {teacher.update: interval, teacher.interval: 24}}
  every 48 steps: {settings: {teacher.update: interval, teacher.interval: 48}}
  DTU-E: {settings: {teacher.score: entropy}}
  DTU-SND: {}
published:
  source: the DT-ST authors' slides, Table 4
  figures:
    - {variant: source model, miou: 36.8}
    - {variant: every 12 steps, miou: 46.2}
    - {variant: DTU-E, miou: 47.2}
    - {variant: DTU-SND, miou: 47.8}
