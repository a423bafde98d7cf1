# python examples/detection.py fit --config configs/detection.yaml
seed_everything: 0
trainer:
  max_epochs: 4
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/detection
model:
  class_path: examples.detection.Detector
  init_args: {num_classes: 91, size: 96}  # room for COCO's ids too, so that only `data` need change
data:
  train: data/shapes-detection/train-{000..003}.tar
  val: data/shapes-detection/val-*.tar
  batch_size: 16
