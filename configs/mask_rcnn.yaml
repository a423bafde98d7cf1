# python examples/detection.py fit --config configs/mask_rcnn.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/mask_rcnn
model:
  class_path: examples.mask_rcnn.MaskDetector
  init_args: {num_classes: 4, size: 96}
data:
  train: data/shapes-masks/train-*.tar
  val: data/shapes-masks/val-*.tar
  batch_size: 8
  task:
    class_path: flash_data.vision.Detection
    init_args:
      drop_crowd: true
      recipe:
        - class_path: torchvision.transforms.v2.ScaleJitter
          init_args: {target_size: [96, 96], scale_range: [0.7, 1.4]}
        - class_path: torchvision.transforms.v2.RandomCrop
          init_args: {size: 96, pad_if_needed: true}
        - class_path: torchvision.transforms.v2.RandomHorizontalFlip
        - class_path: flash_data.vision.CopyPaste
          init_args: {p: 0.5}
        - class_path: torchvision.transforms.v2.SanitizeBoundingBoxes
          init_args: {min_size: 4}
      eval_recipe:
        class_path: flash_data.vision.Letterbox
        init_args: {size: 96}
