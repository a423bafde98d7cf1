# python examples/event_detection.py fit --config configs/event_detection.yaml
seed_everything: 0
trainer:
  max_epochs: 5
  default_root_dir: runs/event_detection
  log_every_n_steps: 10
model:
  class_path: examples.event_detection.Detector
  init_args: {classes: 2, time_bins: 3}
data:
  train:
    class_path: flash_data.events.Sliced
    init_args:
      source: data/toy-moving-shapes/train
      slicer: &slicer
        class_path: flash_data.events.SliceByTime
        init_args: {time_window: 50000, start_time: 0}
  val:
    class_path: flash_data.events.Sliced
    init_args:
      source:
        class_path: flash_data.events.Recordings
        init_args: {path: data/toy-moving-shapes/val, classes: [square, disc]}
      slicer: *slicer
  batch_size: 16
