# python examples/nmnist.py fit --config configs/nmnist.yaml
seed_everything: 0
trainer:
  max_epochs: 12
  default_root_dir: runs/nmnist
  log_every_n_steps: 5
model:
  class_path: examples.nmnist.Classifier
  init_args: {time_bins: 3, filter_time: 10000}
data:
  # Simulated recordings, written on first use. For the real ones, name N-MNIST's Train and Test folders.
  train: data/toy-nmnist/Train
  val: data/toy-nmnist/Test
  batch_size: 32
  cache: memory
