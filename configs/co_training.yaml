# python examples/co_training.py fit --config configs/co_training.yaml
seed_everything: 0
trainer:
  max_epochs: 6
  default_root_dir: runs/co_training
  log_every_n_steps: 10
  callbacks:
    class_path: ModelCheckpoint
    init_args: {dirpath: runs/co_training, filename: last, enable_version_counter: false}
model: {cameras: [top, side], width: 4, history: 2, horizon: 4}
data:
  train:
    class_path: flash_data.Mix
    init_args:
      weights: [1, 1]
      sources:
        - class_path: flash_data.episodes.LeRobot
          init_args: &reacher
            root: ./data/toy-robots/reacher
            episodes: ":80%"
            image_size: 32
            rename: {observation.image: top}
            delta_steps: {top: [-1, 0], observation.state: [-1, 0], action: [0, 1, 2, 3]}
        - class_path: flash_data.episodes.LeRobot
          init_args: &gantry
            root: ./data/toy-robots/gantry
            episodes: ":80%"
            image_size: 32
            rename: {camera.top: top, camera.side: side, position: observation.state, target: action}
            delta_steps: {top: [-1, 0], side: [-1, 0], observation.state: [-1, 0], action: [0, 1, 2, 3]}
  val:
    class_path: flash_data.Mix
    init_args:
      sources:
        - {class_path: flash_data.episodes.LeRobot, init_args: {<<: *reacher, episodes: "80%:"}}
        - {class_path: flash_data.episodes.LeRobot, init_args: {<<: *gantry, episodes: "80%:"}}
  batch_size: 32
  cache: memory
