# A pipeline made with the webdataset library.
# python examples/any_input.py fit --config configs/input_webdataset_pipeline.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_webdataset_pipeline
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: examples.any_input.webdataset_pipeline
    init_args:
      urls: data/points/train-{0..1}.tar
  val: data/points/val.parquet
  batch_size: 32
