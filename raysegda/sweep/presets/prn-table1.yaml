# PRN's main comparison on GTA→Cityscapes: the rows whose methods are presets here.
base: [gta-cityscapes]
seeds: [0, 1, 2]
variants:
  DACS: {base: dacs}
  DACS with PRN: {base: dacs, settings: {prn.enabled: true}}
  DAFormer: {base: daformer}
  MIC: {base: mic}
  PRN: {base: prn}
  DAFormer with HRDA: {base: [daformer, hrda]}
  PRN with HRDA: {base: [prn, hrda]}
published:
  source: the PRN paper's Table 1
  figures:
    - {variant: DACS, miou: 52.2,
       iou: [89.9, 39.7, 87.9, 30.7, 39.5, 38.5, 46.4, 52.8, 88.0, 44.0,
             88.8, 67.2, 35.8, 84.5, 45.7, 50.2, 0.0, 27.3, 34.0]}
    - {variant: DACS with PRN, miou: 57.9,
       iou: [92.7, 48.6, 88.9, 43.2, 33.3, 43.8, 49.0, 38.0, 88.4, 44.0,
             86.5, 70.1, 45.0, 90.0, 41.4, 50.6, 42.0, 45.3, 58.7]}
    - {variant: DAFormer, miou: 68.2,
       iou: [95.7, 70.2, 89.4, 53.5, 48.1, 49.6, 55.8, 59.4, 89.9, 47.9,
             92.5, 72.2, 44.7, 92.3, 74.5, 78.2, 65.1, 55.9, 61.8]}
    - {variant: MIC, miou: 70.6,
       iou: [96.7, 75.0, 90.0, 58.2, 50.4, 51.1, 56.7, 62.1, 90.2, 51.3,
             92.9, 72.4, 47.1, 92.8, 78.9, 83.4, 75.6, 54.2, 62.6]}
    - {variant: PRN, miou: 71.3,
       iou: [95.8, 73.3, 92.8, 56.2, 51.9, 51.6, 59.6, 62.8, 93.1, 49.9,
             96.3, 76.1, 47.0, 96.3, 77.7, 81.7, 68.2, 59.9, 64.3]}
    - {variant: DAFormer with HRDA, miou: 73.8,
       iou: [96.4, 74.4, 91.0, 61.6, 51.5, 57.1, 63.9, 69.3, 91.3, 48.4,
             94.2, 79.0, 52.9, 93.9, 84.1, 85.7, 75.9, 63.9, 67.5]}
    - {variant: PRN with HRDA, miou: 75.0,
       iou: [96.4, 76.2, 90.9, 66.6, 53.6, 58.9, 63.3, 68.9, 92.3, 50.4,
             95.2, 78.3, 54.8, 95.3, 84.8, 87.4, 74.7, 65.3, 70.8]}
