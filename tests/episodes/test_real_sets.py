"""Data sets that other tools wrote."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import flash_data as fd
from flash_data.episodes import LeRobot, Policy
from tests.episodes.support import decode_all

SETS = {
    "cosmos_droid_v30": 722,
    "gr00t_picknplace_v20": 2096,
    "written_v21": 75,
    "written_v30_image": 150,
    "written_v30_video": 150,
}


@pytest.mark.parametrize("task", [fd.Task(), Policy()], ids=["Task", "Policy"])
def test_the_batch_equals_lerobots(real_data, task):
    expected = np.load(real_data / "lerobot/written_v30_video-expected.npz")
    keys = [key.removesuffix("_is_pad") for key in expected if key.endswith("_is_pad")]
    deltas = {key: [step / 15 for step in range(-2, 4)] for key in keys}
    source = LeRobot(real_data / "lerobot/written_v30_video", delta_timestamps=deltas)
    [batch] = fd.Loader(source, len(source), task=task, train=False)
    assert batch.keys() == set(expected)
    for key, values in batch.items():
        picked = np.asarray(values)[expected["index"]]
        assert picked.dtype == expected[key].dtype
        np.testing.assert_array_equal(picked, expected[key])


class Probe(pl.LightningModule):
    """Predicts the timestamp from a camera's mean colour."""

    def __init__(self, camera):
        super().__init__()
        self.camera, self.layer, self.losses = camera, torch.nn.Linear(3, 1), []

    def configure_task(self, stage):
        return Policy(normalize={"timestamp": "min_max"})

    def training_step(self, batch):
        frames = batch[self.camera]
        assert frames.dtype == torch.float32 and 0.2 < frames.max() <= 1
        loss = (self.layer(frames.mean((3, 4)))[..., 0] - batch["timestamp"]).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("name", SETS)
def test_it_opens_and_trains(real_data, tmp_path, name):
    found = fd.as_source(str(real_data / "lerobot" / name))
    assert len(found) == SETS[name]
    [camera] = found.cameras
    deltas = {key: [-1 / found.fps, 0] for key in (camera, "timestamp")}
    source = LeRobot(real_data / "lerobot" / name, delta_timestamps=deltas, image_size=32)
    model = Probe(camera)
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", barebones=True, default_root_dir=tmp_path)
    trainer.fit(model, datamodule=fd.DataModule(source, batch_size=2, num_workers=0))
    assert len(model.losses) == 2 and np.isfinite(model.losses).all()


def test_gr00t_rows_get_their_own_frames_or_by_choice_the_next(real_data):
    root = real_data / "lerobot/gr00t_picknplace_v20"
    frames, rows = (
        decode_all(root / "videos/chunk-000/observation.images.ego_view/episode_000004.mp4"),
        [0, 249, 250, 327],
    )
    for match, numbers in (("auto", rows), ("timestamp", [1, 250, 251, 327])):
        batch = LeRobot(root, episodes=[4], frame_match=match).get_batch(rows).columns
        np.testing.assert_array_equal(batch["observation.images.ego_view"], frames[numbers])
