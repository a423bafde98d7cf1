import jsonargparse
import pytest
import torch

import flash_data as fd
from tests.episodes.support import CAMERA

SOURCES = {
    "LeRobot": "{{root: {root}, episodes: '40%:', image_size: [16, 24], "
    "delta_timestamps: {{action: [0, 0.1]}}}}",
    "Windows": "{{table: {root}/data, fps: 10, episodes: [2, 3, 4], delta_timestamps: {{action: [0, 0.1]}}}}",
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(("crop", "size"), [("0.5", (8, 12)), ("4", (4, 4)), ("[4, 6]", (4, 6))])
def test_a_config_survives_being_saved(clean, name, crop, size):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--source", type=fd.Source)
    parser.add_argument("--task", type=fd.Task)
    text = f"""
source:
  class_path: flash_data.episodes.{name}
  init_args: {SOURCES[name].format(root=clean.root)}
task:
  class_path: flash_data.episodes.Policy
  init_args: {{crop: {crop}, normalize: {{action: min_max}}, stats: [{clean.root}]}}
"""
    made = parser.instantiate_classes(parser.parse_string(parser.dump(parser.parse_string(text))))
    [batch] = fd.Loader(made.source, 32, task=made.task, device="cpu", num_workers=0)
    assert batch["action"].shape == (15, 2, 2, 2)
    assert torch.all(batch["action"].abs() < 1.001)
    assert name == "Windows" or batch[CAMERA].shape[-2:] == size


def test_co_training_and_recipes_are_set_from_a_config(clean):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--source", type=fd.Source)
    parser.add_argument("--task", type=fd.Task)
    text = f"""
source:
  class_path: flash_data.episodes.LeRobot
  init_args: {{root: {clean.root}, rename: {{observation.state: s}}, delta_steps: {{s: [0, 1]}}}}
task:
  class_path: flash_data.episodes.Policy
  init_args:
    relative: {{s: s}}
    pad_to: {{s: 5}}
    per_source: true
    recipe: [{{class_path: torchvision.transforms.v2.RandomCrop, init_args: {{size: 7}}}}]
"""
    made = parser.instantiate_classes(parser.parse_string(parser.dump(parser.parse_string(text))))
    [batch] = fd.Loader(made.source, 64, task=made.task, device="cpu", num_workers=0)
    assert batch["s"].shape == (34, 2, 5) and not batch["s"][:, 0].any()
    assert batch[CAMERA].shape == (34, 3, 7, 7)
