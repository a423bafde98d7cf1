# DALI's ready-made detection pipeline. With bare paths for train and val, this is the native path.
# python examples/dali_detection.py fit --config configs/dali_detection.yaml
seed_everything: 0
trainer:
  max_epochs: 6
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/dali_detection
model:
  class_path: examples.detection.Detector
  init_args: {num_classes: 3, size: 96}
data:
  train: {class_path: flash_data.dali.Images, init_args: {source: data/shapes-raw-boxes/train-*.tar}}
  val: {class_path: flash_data.dali.Images, init_args: {source: data/shapes-raw-boxes/val-*.tar}}
  transform:
    class_path: flash_data.vision.ReadBoxes
    init_args: {boxes: bboxes, labels: labels, format: xywh, normalized: true}
  batch_size: 16
