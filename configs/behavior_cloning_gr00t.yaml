# The five pick-and-place demonstrations that come with NVIDIA's Isaac-GR00T (LeRobot v2.0).
# Put or link them at data/gr00t, then:
# python examples/behavior_cloning.py fit --config configs/behavior_cloning_gr00t.yaml
seed_everything: 0
trainer:
  max_epochs: 6
  default_root_dir: runs/behavior_cloning_gr00t
  log_every_n_steps: 10
model:
  class_path: examples.behavior_cloning.Cloner
  init_args:
    camera: observation.images.ego_view
    state_size: 44
    action_size: 44
    history: 2
    horizon: 4
    lr: 0.0002  # faster, it learns the four training episodes by heart
data:
  train:
    class_path: flash_data.episodes.LeRobot
    init_args:
      root: ./data/gr00t
      episodes: [0, 1, 2, 3]
      image_size: 64
      delta_timestamps: &window
        observation.images.ego_view: [-0.05, 0.0]
        observation.state: [-0.05, 0.0]
        action: [0.0, 0.05, 0.1, 0.15]
  val:
    class_path: flash_data.episodes.LeRobot
    init_args:
      root: ./data/gr00t
      episodes: [4]
      image_size: 64
      delta_timestamps: *window
  batch_size: 32
  cache: memory
