"""Batches by aspect ratio, against plain batches of one size."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, Epochs
from benchmarks.photos import make_recipe_photos, shard_files

SIZES = [(256, 256), (240, 272), (224, 296), (208, 312), (192, 344), (272, 240), (296, 224), (312, 208)]
PLAIN = f"{OURS}, plain batches of one size"
WHOLE = f"{OURS}, plain batches of whole photos"


def _ours(folder: Path, cores: int, *, sizes: int, bucketed: bool, executor: str = "auto") -> Epochs:
    """With no sizes, the whole photo is squeezed into the first."""
    from torchvision.transforms import v2

    import flash_data as fd

    step = fd.vision.NearestSize(SIZES[:sizes]) if sizes else v2.Resize(SIZES[0])
    loader = fd.Loader(
        fd.WebDataset(shard_files(folder)),
        BATCH,
        task=fd.vision.Classification(recipe=[step]),
        batch_by=fd.Buckets("size") if bucketed else None,
        num_workers=cores,
        executor=executor,
    )
    return lambda: (len(images) for images, _ in loader)


CASES = [
    Case(
        "buckets",
        "Buckets by aspect ratio",
        "recipe-photos",
        make_recipe_photos,
        [
            Contender(OURS, partial(_ours, sizes=8, bucketed=True)),
            Contender(f"{OURS}, one bucket", partial(_ours, sizes=1, bucketed=True)),
            Contender(PLAIN, partial(_ours, sizes=1, bucketed=False)),
            Contender(WHOLE, partial(_ours, sizes=0, bucketed=False)),
            Contender(f"{OURS}, processes", partial(_ours, sizes=8, bucketed=True, executor="process")),
            Contender(f"{PLAIN}, processes", partial(_ours, sizes=1, bucketed=False, executor="process")),
        ],
        [Target(PLAIN, 0.9), Target(f"{PLAIN}, processes", 0.9, f"{OURS}, processes")],
        note='`NearestSize` with 8 sizes of about 256x256 pixels, and `Buckets("size")`, from tar shards. '
        "The plain path crops every photo to a square, and so has less to decode. With one bucket, the work "
        "is the same as the plain path's. Whole photos, squeezed into a square, are about as much work as 8 "
        "buckets.",
        takes_photos=True,
    )
]
