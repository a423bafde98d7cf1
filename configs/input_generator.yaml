# An endless generator function: max_steps ends the run.
# python examples/any_input.py fit --config configs/input_generator.yaml
seed_everything: 0
trainer:
  max_steps: 60
  val_check_interval: 30
  default_root_dir: runs/input_generator
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: flash_data.Stream
    init_args: {obj: examples.any_input.endless}
  val: data/points/val.parquet
  batch_size: 32
