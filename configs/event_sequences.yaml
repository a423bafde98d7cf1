# python examples/event_sequences.py fit --config configs/event_sequences.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  default_root_dir: runs/event_sequences
  log_every_n_steps: 10
model:
  remembers: true
data:
  train:
    class_path: flash_data.events.Sequences
    init_args:
      length: 6
      slices:
        class_path: flash_data.events.Sliced
        init_args:
          source: data/toy-hops/train
          slicer: &slicer
            class_path: flash_data.events.SliceByTime
            init_args: {time_window: 50000, start_time: 0}
  val:
    class_path: flash_data.events.Sequences
    init_args:
      length: 6
      slices:
        class_path: flash_data.events.Sliced
        init_args: {source: data/toy-hops/val, slicer: *slicer}
  batch_size: 4
