# Three data sets that other tools wrote. Put or link them under data/lerobot, then:
# python examples/co_training.py fit --config configs/co_training_real.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/co_training_real
  log_every_n_steps: 10
  callbacks:
    class_path: ModelCheckpoint
    init_args: {dirpath: runs/co_training_real, filename: last, enable_version_counter: false}
model: {cameras: [top, side], width: 44, history: 2, horizon: 4}
data:
  train:
    class_path: flash_data.Mix
    init_args:
      sources:
        # The pick-and-place demonstrations of NVIDIA's Isaac-GR00T: version 2.0, 20 fps, 44 joints.
        - class_path: flash_data.episodes.LeRobot
          init_args: &gr00t
            root: ./data/lerobot/gr00t_picknplace_v20
            episodes: ":80%"
            image_size: 32
            columns: []
            rename: {observation.images.ego_view: top}
            delta_steps: &window {top: [-1, 0], observation.state: [-1, 0], action: [0, 1, 2, 3]}
        # The gripper of the DROID episode in NVIDIA's Cosmos: version 3.0, 15 fps, a single number.
        - class_path: flash_data.episodes.LeRobot
          init_args:
            root: ./data/lerobot/cosmos_droid_v30
            image_size: 32
            columns: []
            rename:
              observation.image.exterior_image_2_left: side
              observation.state.gripper_position: observation.state
              action.gripper_position: action
            delta_steps: {side: [-1, 0], observation.state: [-1, 0], action: [0, 1, 2, 3]}
        # A set from LeRobot's own writer: version 3.0, 15 fps, 4 numbers.
        - class_path: flash_data.episodes.LeRobot
          init_args: &written
            root: ./data/lerobot/written_v30_video
            episodes: ":80%"
            image_size: 32
            columns: []
            rename: {observation.image: top}
            delta_steps: *window
  val:  # DROID has no second episode. The others keep the dataset_index that they have in training.
    class_path: flash_data.Mix
    init_args:
      sources:
        - {class_path: flash_data.episodes.LeRobot, init_args: {<<: *gr00t, episodes: "80%:"}}
        - {class_path: flash_data.episodes.LeRobot, init_args: {<<: *written, episodes: "80%:"}}
  batch_size: 32
  cache: memory
