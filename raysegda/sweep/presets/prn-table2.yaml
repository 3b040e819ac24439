# PRN's main comparison on Cityscapes→Dark Zurich: the rows whose methods are presets here.
base: [cityscapes-darkzurich]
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
  source: the PRN paper's Table 2, on Dark Zurich's withheld test labels, which do not compare with validation scores
  figures:
    - {variant: DACS, miou: 36.7,
       iou: [83.1, 49.1, 67.4, 33.2, 16.6, 42.9, 20.7, 35.6, 31.7, 5.1,
             6.5, 41.7, 18.2, 68.8, 76.4, 0.0, 61.6, 27.7, 10.7]}
    - {variant: DACS with PRN, miou: 38.2,
       iou: [75.8, 43.1, 54.5, 16.6, 15.0, 36.2, 35.9, 38.1, 59.0, 28.6,
             26.4, 52.4, 45.8, 68.7, 34.3, 1.5, 47.0, 30.7, 16.5]}
    - {variant: DAFormer, miou: 53.8,
       iou: [93.5, 65.5, 73.3, 39.4, 19.2, 53.3, 44.1, 44.0, 59.5, 34.5,
             66.6, 53.4, 52.7, 82.1, 52.7, 9.5, 89.3, 50.5, 38.5]}
    - {variant: MIC, miou: 54.6,
       iou: [88.2, 60.5, 73.5, 53.5, 23.8, 52.3, 44.6, 43.8, 68.6, 34.0,
             58.1, 57.8, 48.2, 78.7, 58.0, 13.3, 91.2, 46.1, 42.9]}
    - {variant: PRN, miou: 58.4,
       iou: [94.3, 74.8, 82.5, 53.2, 26.4, 62.3, 43.6, 49.9, 66.3, 37.1,
             69.3, 67.9, 61.9, 81.2, 53.9, 13.8, 90.5, 44.7, 35.0]}
    - {variant: DAFormer with HRDA, miou: 55.9,
       iou: [90.4, 56.3, 72.0, 39.5, 19.5, 57.8, 52.7, 43.1, 59.3, 29.1,
             70.5, 60.0, 58.6, 84.0, 75.5, 11.2, 90.5, 51.6, 40.9]}
    - {variant: PRN with HRDA, miou: 58.6,
       iou: [92.9, 55.8, 74.5, 40.2, 21.3, 61.9, 53.9, 45.4, 63.9, 35.6,
             76.9, 63.2, 64.3, 89.3, 71.2, 14.4, 89.5, 52.8, 47.3]}
