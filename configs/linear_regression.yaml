# python examples/linear_regression.py fit --config configs/linear_regression.yaml
seed_everything: 0
trainer:
  max_epochs: 2
  default_root_dir: runs/linear_regression
model:
  class_path: examples.linear_regression.Line
  init_args: {features: 32}
data:
  train: data/regression/train
  val: data/regression/val
  batch_size: 256
