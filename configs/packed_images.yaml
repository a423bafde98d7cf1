# python examples/packed_images.py fit --config configs/packed_images.yaml
seed_everything: 0
trainer:
  max_epochs: 8
  log_every_n_steps: 10
  default_root_dir: runs/packed_images
model:
  class_path: examples.classification.Classifier
  init_args: {num_classes: 3, size: 48}
data:
  train: data/shapes-packed/train
  val: data/shapes-packed/val
  batch_size: 32
