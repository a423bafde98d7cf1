# python examples/behavior_cloning.py fit --config configs/behavior_cloning.yaml
seed_everything: 0
trainer:
  max_epochs: 8
  default_root_dir: runs/behavior_cloning
  log_every_n_steps: 10
model:
  class_path: examples.behavior_cloning.Cloner
  init_args: {camera: observation.image, state_size: 2, action_size: 2, history: 2, horizon: 4}
data:
  train:
    class_path: flash_data.episodes.LeRobot
    init_args:
      root: ./data/toy-reaching
      episodes: ":80%"
      delta_timestamps: &window
        observation.image: [-0.1, 0.0]
        observation.state: [-0.1, 0.0]
        action: [0.0, 0.1, 0.2, 0.3]
  val:
    class_path: flash_data.episodes.LeRobot
    init_args:
      root: ./data/toy-reaching
      episodes: "80%:"
      delta_timestamps: *window
  batch_size: 32
  cache: memory
