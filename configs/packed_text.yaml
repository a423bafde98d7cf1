# python examples/packed_text.py fit --config configs/packed_text.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 1
  default_root_dir: runs/packed_text
model:
  class_path: examples.packed_text.LanguageModel
data:
  train: data/text/train.jsonl
  val: data/text/val.jsonl
  transform: examples.packed_text.tokenise
  batch_by:
    class_path: flash_data.Budget
    init_args:
      size: examples.packed_text.count_tokens
      limit: 512
