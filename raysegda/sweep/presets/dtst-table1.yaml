# DT-ST's main comparison on GTA→Cityscapes, from both source models.
base: [dtst, gta-cityscapes]
seeds: [0, 1, 2]
sources:
  original: {base: dtst-source}
  dg: {base: dtst-source, settings: {dsu.probability: 0.5}}
space:
  model.init: ['source:original', 'source:dg']
published:
  source: the DT-ST authors' slides, Table 1
  figures:
    - {variant: source model, model.init: 'source:original', miou: 36.8,
       iou: [65.0, 16.1, 68.7, 18.6, 16.8, 21.3, 31.4, 11.2, 83.0, 22.0,
             78.0, 54.4, 33.8, 73.9, 12.7, 30.7, 13.7, 28.1, 19.7]}
    # One class is missing from this row's source.
    - {model.init: 'source:original', miou: 52.1}
    - {variant: source model, model.init: 'source:dg', miou: 43.3,
       iou: [80.2, 30.2, 79.6, 30.7, 20.3, 31.9, 36.1, 18.6, 80.6, 23.9,
             75.2, 63.0, 36.2, 84.8, 31.2, 36.1, 4.4, 31.2, 28.0]}
    - {model.init: 'source:dg', miou: 55.4,
       iou: [93.5, 57.6, 84.7, 36.5, 25.2, 33.4, 44.7, 36.7, 86.8, 42.8,
             81.3, 62.3, 37.2, 88.1, 48.7, 50.6, 35.5, 48.3, 59.1]}
