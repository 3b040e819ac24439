# PRN's main comparison on SYNTHIA→Cityscapes: the rows whose methods are presets here.
base: [synthia-cityscapes]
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
  source: the PRN paper's Table 4
  figures:
    - {variant: DACS, miou: 48.4,
       iou: [80.6, 25.1, 81.9, 21.5, 2.9, 37.2, 22.7, 24.0, 83.7,
             90.8, 67.6, 38.3, 82.9, 38.9, 28.5, 47.6]}
    - {variant: DACS with PRN, miou: 56.2,
       iou: [88.1, 47.1, 84.8, 37.5, 0.9, 45.0, 55.4, 38.6, 88.2,
             85.2, 75.2, 25.5, 88.4, 51.9, 41.3, 46.4]}
    - {variant: DAFormer, miou: 60.9,
       iou: [84.5, 40.7, 88.4, 41.5, 6.5, 50.0, 55.0, 54.6, 86.0,
             89.8, 73.2, 48.2, 87.2, 53.2, 53.9, 61.7]}
    - {variant: MIC, miou: 62.2,
       iou: [83.0, 40.9, 88.2, 37.6, 9.0, 52.4, 56.0, 56.5, 87.6,
             93.4, 74.2, 51.4, 87.1, 59.6, 57.9, 61.2]}
    - {variant: PRN, miou: 63.3,
       iou: [86.6, 44.7, 91.7, 44.4, 9.3, 53.0, 55.9, 57.2, 88.3,
             89.2, 75.1, 49.8, 91.2, 56.9, 55.9, 63.8]}
    - {variant: DAFormer with HRDA, miou: 65.8,
       iou: [85.2, 47.7, 88.8, 49.5, 4.8, 57.2, 65.7, 60.9, 85.3,
             92.9, 79.4, 52.8, 89.0, 64.7, 63.9, 64.9]}
    - {variant: PRN with HRDA, miou: 66.5,
       iou: [87.8, 49.4, 88.1, 49.5, 5.3, 59.1, 65.6, 62.2, 85.6,
             94.2, 79.1, 53.6, 87.1, 65.6, 65.8, 66.2]}
