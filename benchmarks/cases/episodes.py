"""Windows of robot episodes, against LeRobot."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from benchmarks.case import OURS, Case, Contender, Target

FPS = 15
EPISODE = 150
OFFSETS = [step / FPS for step in range(-2, 4)]
BLOCK = 16
LEROBOT = "LeRobot"
NORMALISED, FLOOR = f"{OURS}, relative and normalised", "the codec alone"
BLOCKS, CACHED = f"{OURS}, block shuffle", f"{OURS}, cache"


def _filmed(seed: int, height: int, width: int):
    """An episode's frames: the camera drifts over a photo."""
    import numpy as np

    from benchmarks.photos import photo

    scene = np.asarray(photo(seed, (width * 5 // 4, height * 5 // 4), 0.4)[0])
    turns = np.linspace(0, 2 * np.pi, EPISODE)
    corners = zip((1 + np.sin(turns)) * (height // 8), (1 + np.cos(turns)) * (width // 8), strict=True)
    return np.stack([scene[int(top) :, int(left) :][:height, :width] for top, left in corners])


def _make(
    folder: Path, *, episodes: int, per_file: int, cameras: int = 0, size=(84, 84), codec="av1"
) -> None:
    """Every video file of a camera holds the same episodes, so that only one has to be encoded."""
    import numpy as np

    from examples.toy_robot import write_lerobot

    rng = np.random.default_rng(0)
    films = [
        {f"observation.images.{camera}": _filmed(100 * camera + number, *size) for camera in range(cameras)}
        for number in range(per_file)
    ]
    made = [
        {key: rng.normal(size=(EPISODE, 14)).astype(np.float32) for key in ("observation.state", "action")}
        | films[number % per_file]
        | {"task": f"task {number % 5}"}
        for number in range(episodes)
    ]
    write_lerobot(folder / "set", made, FPS, codec=codec, episodes_per_file=per_file)


def _deltas(cameras: int) -> dict[str, list[float]]:
    keys = ["observation.state", "action", *(f"observation.images.{camera}" for camera in range(cameras))]
    return dict.fromkeys(keys, OFFSETS)


def _ours(folder: Path, cores: int, *, cameras: int, batch: int, block=None, cache=False):
    import flash_data as fd

    source = fd.episodes.LeRobot(folder / "set", delta_timestamps=_deltas(cameras), block_shuffle=block)
    loader = fd.Loader(
        source, batch, task=fd.episodes.Policy(), cache=folder / "cache" if cache else None, device=None
    )
    return lambda: (len(made["action"]) for made in loader)


def _normalised(folder: Path, cores: int):
    import flash_data as fd

    source = fd.episodes.LeRobot(folder / "set", delta_timestamps=_deltas(0))
    modes = {"action": "mean_std", "observation.state": "mean_std"}
    task = fd.episodes.Policy(relative={"action": "observation.state"}, normalize=modes)
    loader = fd.Loader(source, 256, task=task, device="cpu")
    return lambda: (len(made["action"]) for made in loader)


def _codec_alone(folder: Path, cores: int, *, batch: int):
    """Decodes just the packets that a batch's windows need, from memory, and throws the frames away."""
    import av
    import numpy as np
    from torch.utils.data import DataLoader

    from flash_data.codecs.video import Video

    cameras = []
    for camera in sorted((folder / "set/videos").iterdir()):
        packets, keys = [], []
        for path in sorted(camera.glob("*/*.mp4")):
            index, data = Video(str(path)).index(), path.read_bytes()
            keys += (index.starts + len(packets)).tolist()
            for offset, size in zip(index.offsets.tolist(), index.sizes.tolist(), strict=True):
                packets.append(av.Packet(size))
                packets[-1].update(data[offset : offset + size])
        decoder = av.CodecContext.create(index.codec.name, "r")
        decoder.thread_count, decoder.extradata = 1, index.codec.extradata
        cameras.append((decoder, packets, np.array(keys)))

    def decode(anchors: list[int]) -> int:
        episodes, steps = np.divmod(np.array(anchors)[:, None], EPISODE)
        rows = episodes * EPISODE + (steps + np.rint(np.multiply(OFFSETS, FPS)).astype(int)).clip(
            0, EPISODE - 1
        )
        for decoder, packets, keys in cameras:
            for number in np.union1d(rows, keys[rows]).tolist():
                decoder.decode(packets[number])
        return len(anchors)

    rows = range(len(cameras[0][1]))
    loader = DataLoader(rows, batch, True, num_workers=cores, collate_fn=decode, persistent_workers=True)
    return lambda: iter(loader)


def _fill_cache(folder: Path) -> None:
    import flash_data as fd

    for _ in fd.episodes.LeRobot(folder / "set").cache(folder / "cache"):
        pass


def _lerobot(folder: Path, cores: int, *, cameras: int, batch: int, backend: str = "torchcodec"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "lerobot-cache"))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader

    dataset = LeRobotDataset(
        "local/bench",
        root=folder / "set",
        delta_timestamps=_deltas(cameras),
        return_uint8=True,
        video_backend=backend,
    )
    loader = DataLoader(dataset, batch, shuffle=True, num_workers=cores, persistent_workers=True)
    return lambda: (len(made["action"]) for made in loader)


def _pair(cameras: int, batch: int, **ours) -> list[Contender]:
    return [
        Contender(OURS, partial(_ours, cameras=cameras, batch=batch), **ours),
        Contender(LEROBOT, partial(_lerobot, cameras=cameras, batch=batch), env="lerobot"),
    ]


_AV1 = "AV1 with a key frame every 2"
_WORK = "Shuffled windows of 6 steps on every key; state and action have 14 numbers each."
_PEER = "LeRobot has a persistent worker per core, torchcodec and `return_uint8=True`."
_FLOOR = "The codec alone decodes the same packets from memory, in a process per core, and converts no frame."

CASES = [
    Case(
        "episodes-state",
        "Robot episodes: state only",
        "episodes-state",
        partial(_make, episodes=700, per_file=350),
        [*_pair(0, 256, warm=True), Contender(NORMALISED, _normalised, warm=True)],
        [Target(LEROBOT, 100), Target(LEROBOT, 150, NORMALISED)],
        note=f"105,000 rows, batch 256. {_WORK} LeRobot has a persistent worker per core, and neither makes "
        "actions relative nor normalises.",
    ),
    Case(
        "episodes-84",
        "Robot episodes: 84x84 video",
        "episodes-84",
        partial(_make, episodes=200, per_file=10, cameras=1),
        [
            *_pair(1, 256),
            Contender(FLOOR, partial(_codec_alone, batch=256)),
            Contender(BLOCKS, partial(_ours, cameras=1, batch=256, block=BLOCK)),
            Contender(
                CACHED, partial(_ours, cameras=1, batch=256, cache=True), warm=True, prepare=_fill_cache
            ),
        ],
        [Target(LEROBOT, 3), Target(LEROBOT, 5, BLOCKS), Target(LEROBOT, 50, CACHED)],
        note=f"30,000 rows, {_AV1}, batch 256, `block_shuffle={BLOCK}`. {_WORK} {_PEER} {_FLOOR}",
    ),
    Case(
        "episodes-640",
        "Robot episodes: two 640x480 cameras",
        "episodes-640",
        partial(_make, episodes=40, per_file=1, cameras=2, size=(480, 640)),
        [*_pair(2, 16), Contender(FLOOR, partial(_codec_alone, batch=16))],
        [Target(LEROBOT, 2.5)],
        note=f"6,000 rows, {_AV1}. Batch 16, as one of 256 takes 2.8 GB. {_WORK} {_PEER} {_FLOOR}",
    ),
]
