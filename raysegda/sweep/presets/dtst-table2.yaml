# DT-ST's main comparison on SYNTHIA→Cityscapes, from both source models.
base: [dtst, synthia-cityscapes]
seeds: [0, 1, 2]
sources:
  original: {base: dtst-source}
  dg: {base: dtst-source, settings: {dsu.probability: 0.5}}
space:
  model.init: ['source:original', 'source:dg']
published:
  source: the DT-ST authors' slides, Table 2
  figures:
    - {variant: source model, model.init: 'source:original', miou: 33.1,
       iou: [52.2, 23.6, 62.2, 6.0, 0.2, 28.3, 7.3, 12.7, 79.7,
             75.7, 52.5, 10.2, 75.0, 24.6, 8.9, 10.3]}
    - {model.init: 'source:original', miou: 47.7,
       iou: [79.4, 41.4, 73.9, 5.9, 1.5, 30.6, 35.3, 19.8, 86.0,
             86.0, 63.8, 28.6, 86.3, 36.6, 35.2, 53.2]}
    - {variant: source model, model.init: 'source:dg', miou: 37.8,
       iou: [76.8, 29.8, 67.9, 10.7, 0.3, 29.5, 9.5, 16.8, 79.8,
             78.3, 52.5, 13.8, 78.5, 28.5, 12.8, 19.9]}
    - {model.init: 'source:dg', miou: 50.7,
       iou: [88.9, 45.8, 83.3, 13.7, 0.8, 32.7, 31.6, 20.8, 85.7,
             82.5, 64.4, 27.8, 88.1, 50.9, 37.6, 57.3]}
