# configs/classification.yaml, through DALI's ready-made classification pipeline.
# python examples/classification.py fit --config configs/dali_classification.yaml
seed_everything: 0
trainer:
  max_epochs: 8
  log_every_n_steps: 10
  default_root_dir: runs/dali_classification
model:
  class_path: examples.classification.Classifier
  init_args: {num_classes: 3, size: 48}
data:
  train: {class_path: flash_data.dali.Images, init_args: {source: data/shapes-classification/train}}
  val: {class_path: flash_data.dali.Images, init_args: {source: data/shapes-classification/val}}
  batch_size: 32
