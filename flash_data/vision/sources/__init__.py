"""Sources of image files: folders of classes, COCO, YOLO and Pascal VOC."""
