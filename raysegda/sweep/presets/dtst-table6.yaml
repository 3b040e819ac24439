# DTU's cap on the steps between teacher updates, on both tasks.
base: [dtst]
settings: {model.init: 'source:dg'}
seeds: [0, 1, 2]
sources:
  dg: {base: dtst-source, settings: {dsu.probability: 0.5}}
space:
  data.benchmark: [gta-cityscapes, synthia-cityscapes]
  teacher.max_interval: [30, 50, 70, 90, 110]   # M
published:
  source: the DT-ST authors' slides, Table 6
  figures:
    - {data.benchmark: gta-cityscapes, teacher.max_interval: 30, miou: 55.0}
    - {data.benchmark: gta-cityscapes, teacher.max_interval: 50, miou: 55.4}
    - {data.benchmark: gta-cityscapes, teacher.max_interval: 70, miou: 55.3}
    - {data.benchmark: gta-cityscapes, teacher.max_interval: 90, miou: 55.1}
    - {data.benchmark: gta-cityscapes, teacher.max_interval: 110, miou: 54.9}
    - {data.benchmark: synthia-cityscapes, teacher.max_interval: 30, miou: 50.4}
    - {data.benchmark: synthia-cityscapes, teacher.max_interval: 50, miou: 50.7}
    - {data.benchmark: synthia-cityscapes, teacher.max_interval: 70, miou: 50.7}
    - {data.benchmark: synthia-cityscapes, teacher.max_interval: 90, miou: 50.5}
    - {data.benchmark: synthia-cityscapes, teacher.max_interval: 110, miou: 50.1}
