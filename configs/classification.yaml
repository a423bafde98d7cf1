# python examples/classification.py fit --config configs/classification.yaml
seed_everything: 0
trainer:
  max_epochs: 4
  log_every_n_steps: 10
  default_root_dir: runs/classification
model:
  class_path: examples.classification.Classifier
  init_args: {num_classes: 3, size: 48}
data:
  train: data/shapes-classification/train
  val: data/shapes-classification/val
  batch_size: 32
