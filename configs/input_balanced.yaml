# Classes of very different sizes, drawn equally often.
# python examples/any_input.py fit --config configs/input_balanced.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_balanced
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: flash_data.Sampled
    init_args:
      weights: balanced
      source:
        class_path: examples.any_input.Points
        init_args: {shares: [0.9, 0.05, 0.05]}
  val: data/points/val.parquet
  batch_size: 32
