# Your own @pipeline_def. Its samples go through the model's collate and on_device.
# python examples/dali_detection.py fit --config configs/dali_own_pipeline.yaml
seed_everything: 0
trainer:
  max_epochs: 6
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/dali_own_pipeline
model:
  class_path: examples.detection.Detector
  init_args: {num_classes: 3, size: 96}
data:
  train:
    class_path: flash_data.dali.Pipeline
    init_args: &pipeline
      factory: examples.dali_detection.boxes_pipeline
      outputs: [image, boxes, labels]
      kwargs: {shards: data/shapes-raw-boxes/train-*.tar, size: 96}
      collate: true
      classes: [circle, square, triangle]
  val:
    class_path: flash_data.dali.Pipeline
    init_args:
      <<: *pipeline
      kwargs: {shards: data/shapes-raw-boxes/val-*.tar, size: 96}
  batch_size: 16
