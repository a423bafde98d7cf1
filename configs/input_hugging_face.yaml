# A Hugging Face dataset.
# python examples/any_input.py fit --config configs/input_hugging_face.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_hugging_face
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: examples.any_input.hugging_face
  val: data/points/val.parquet
  batch_size: 32
