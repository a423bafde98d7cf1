# COCO 2017, unpacked in data/coco. This one wants a GPU.
# python examples/detection.py fit --config configs/detection_coco.yaml
seed_everything: 0
trainer:
  max_epochs: 24
  gradient_clip_val: 10
  default_root_dir: runs/detection_coco
model:
  class_path: examples.detection.Detector
  init_args: {num_classes: 91, size: 416, backbone: resnet50, lr: 2.0e-4}
data:
  train:
    class_path: flash_data.vision.Coco
    init_args: {images: data/coco/train2017, annotations: data/coco/annotations/instances_train2017.json}
  val:
    class_path: flash_data.vision.Coco
    init_args: {images: data/coco/val2017, annotations: data/coco/annotations/instances_val2017.json}
  batch_size: 16
