"""Labels that a labelling tool exported as outlines: COCO, CVAT, LabelMe and YOLO."""
