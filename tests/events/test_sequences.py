"""Sequences from real files. Slice n of recording r has its events at x = n % 40, y = r."""

from itertools import islice

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import flash_data as fd
from flash_data.vision.tasks.layouts import LAYOUTS
from tests.events import files
from tests.events.files import events_of, write
from tests.events.test_tasks import Stepwise, StepwiseDetection, equal
from tests.support.ranks import run_ranks

E = fd.events
LENGTHS = [3, 30, 7, 1, 18, 12]
ALL = sorted((r, n) for r, length in enumerate(LENGTHS) for n in range(length))
SLICER = E.SliceByTime(1000, start_time=0)
TASK = E.Classification(E.ToImage())


def members():
    """Every fourth slice has a box and a label."""
    for r, length in enumerate(LENGTHS):
        numbers = np.arange(length).repeat(20)
        yield f"r{r}", "dat", files.dat_bytes(events_of(numbers * 1000 + 5, numbers % 40, r))
        labelled = range(2, length, 4)
        yield f"r{r}", "bbox.npy", files.box_bytes([(n * 1000 + 900, n, r, 1, 1, 1) for n in labelled])
        rows = "".join(f"{n},{n * 1000},{n * 1000 + 1000}\n" for n in labelled)
        yield f"r{r}", "labels.csv", f"class,startTime_usec,endTime_usec\n{rows}".encode()


def write_files(folder):
    for key, kind, data in members():
        write(folder / f"{key}{'.' if kind == 'dat' else '_'}{kind}", data)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("recordings"))


def sequences(folder, length=4, random_share=0, **options):
    return E.Sequences(E.Sliced(folder, SLICER, **options), length, random_share=random_share)


def loader(source, batch_size=3, task=TASK, **options):
    return fd.Loader(source, batch_size, task=task, **{"num_workers": 0, "device": "cpu", **options})


def rows_of(batch):
    """Each row's slices, as the frames show them. The rest of the batch must agree."""
    rows = []
    for row, frames in enumerate(batch["frames"]):
        lit = [frame.sum(0).nonzero().tolist() for frame in frames]
        rows.append([tuple(*own) for own in lit if own])
        assert batch["is_pad"][row].tolist() == [not own for own in lit]
        assert batch["start"][row].tolist() == [own[0][1] * 1000 if own else -1 for own in lit]
        assert batch["is_labelled"][row].tolist() == [bool(own) and own[0][1] % 4 == 2 for own in lit]
        assert all(f"r{r}" in batch["recording"][row] for r, _ in rows[-1])
        assert rows[-1] or (batch["is_first"][row] and batch["recording"][row] == "")
    return rows


def served(batches, rows=None):
    found, before = [], None
    for batch in batches:
        now = rows_of(batch)[:rows]
        for place, row in enumerate(now):
            if not batch["is_first"][place]:
                assert row[0] == (before[place][-1][0], before[place][-1][1] + 1)
            found += row
        before = now
    return sorted(found)


def shards(folder, tmp_path):
    named = [(f"{key}.{kind}", data) for key, kind, data in members()]
    return [str(files.write_tar(tmp_path / f"{n}.tar", dict(named[9 * n : 9 * n + 9]))) for n in range(2)]


def halves(folder, **options):
    return fd.Mix(
        [E.Sliced([f"{folder}/r{r}.dat" for r in own], SLICER, **options) for own in ("024", "135")]
    )


SOURCES = {
    "files": lambda folder, tmp: sequences(folder),
    "indexed": lambda folder, tmp: sequences(folder, metadata_path=tmp),
    "shards": lambda folder, tmp: sequences(shards(folder, tmp)),
    "indexed shards": lambda folder, tmp: sequences(shards(folder, tmp), metadata_path=tmp / "index"),
    "data set": lambda folder, tmp: sequences(E.Recordings(folder).map(dict)),
    "mix": lambda folder, tmp: E.Sequences(halves(folder), 4),
    "indexed mix": lambda folder, tmp: E.Sequences(halves(folder, metadata_path=tmp), 4),
    "mapped": lambda folder, tmp: E.Sequences(E.Sliced(folder, SLICER).map(dict), 4).map(dict),
    "filtered": lambda folder, tmp: E.Sequences(E.Sliced(folder, SLICER, metadata_path=tmp).filter(bool), 4),
    "cached": lambda folder, tmp: E.Sequences(E.Sliced(folder, SLICER).cache(tmp), 4),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_slice_comes_once_in_rows_that_continue_and_resume(folder, tmp_path, small_pieces, kind):
    source = SOURCES[kind](folder, tmp_path)
    training = loader(source)
    first, second = list(training), list(training)
    assert served(first) == served(second) == ALL and not equal(first, second)
    assert {batch["frames"].shape for batch in first} == {(3, 4, 2, 30, 40)}
    assert all(torch.equal(b["labels"], torch.where(b["is_labelled"], b["start"] // 1000, -1)) for b in first)

    stopped, resumed, wider = loader(source), loader(source), loader(source, 5)
    head = list(islice(stopped, 3))
    for other in (resumed, wider):
        other.load_state_dict(stopped.state_dict())
    assert equal(head + list(resumed), first)
    assert sorted(served(head) + served(wider)) == ALL

    evaluated = list(loader(source, train=False))
    assert served(evaluated) == ALL
    assert sum(int((batch["is_first"] & ~batch["is_pad"][:, 0]).sum()) for batch in evaluated) == len(LENGTHS)


@pytest.mark.parametrize("kind", [E.Classification, E.Detection])
def test_workers_caches_and_subclasses_change_no_batch(folder, tmp_path, kind):
    steps = {"augment_events": [E.RandomFlipLR(), E.DropEvent(0.5)], "augment_frames": E.RandomFrameCrop(28)}
    task, source = kind(E.ToImage(), **steps), sequences(folder)
    expected = list(loader(source, task=task))
    for options in (
        {"num_workers": 2},
        {"num_workers": 1, "executor": "process"},
        *[{"cache": tmp_path}] * 2,
    ):
        assert equal(list(loader(source, task=task, **options)), expected), options
    subclass = (Stepwise if kind is E.Classification else StepwiseDetection)(E.ToImage(), **steps)
    assert equal(list(loader(source, task=subclass)), expected)


def test_histograms_are_padded_like_other_frames(folder):
    histograms = E.Classification(E.ToStackedHistogram(n_time_bins=1))
    assert equal(list(loader(sequences(folder), task=histograms)), list(loader(sequences(folder))))


def flip_at_random(frames):
    return frames.flip(-1) if torch.rand(()) < 0.5 else frames


@pytest.mark.parametrize("steps", [{"augment_events": E.RandomFlipLR()}, {"augment_frames": flip_at_random}])
def test_one_draw_holds_for_a_whole_run(folder, steps):
    runs, current = [], {}
    training = loader(sequences(folder), task=E.Classification(E.ToImage(), **steps))
    for batch in [*training, *training]:
        for row, real in enumerate(~batch["is_pad"]):
            if batch["is_first"][row]:
                runs.append(current.setdefault((row, len(runs)), set()))
                current[row] = runs[-1]
            x = batch["frames"][row, real].sum((1, 2)).argmax(1)
            current[row].update((x != batch["start"][row, real] // 1000).tolist())
    assert {frozenset(run) for run in runs if run} == {frozenset([True]), frozenset([False])}


def test_noise_differs_from_slice_to_slice_of_a_run(folder):
    task = E.Classification(E.ToImage(), augment_events=E.UniformNoise(n=1))
    frames = next(iter(loader(sequences(folder / "r1.dat"), 1, task)))["frames"][0]
    assert len({tuple((frame == 1).nonzero().flatten().tolist()) for frame in frames}) == 4


@pytest.mark.parametrize("options", [{}, {"cache": "memory"}])
def test_random_rows_come_last_and_end_on_a_label(folder, tmp_path, options):
    source = sequences(folder, 3, 0.5, metadata_path=tmp_path)
    batches = list(loader(source, 4, **options))
    assert served(batches, rows=2) == ALL
    clips = [row for batch in batches for row in rows_of(batch)[2:]]
    assert all(clip == [(clip[0][0], clip[0][1] + n) for n in range(3)] for clip in clips)
    assert {clip[-1] for clip in clips} == {(r, n) for r, n in ALL if n % 4 == 2}
    assert all(batch["is_first"][2:].all() for batch in batches)
    stopped, resumed = loader(source, 4, **options), loader(source, 4, **options)
    head = list(islice(stopped, 5))
    resumed.load_state_dict(stopped.state_dict())
    assert equal(head + list(resumed), batches)
    assert served(loader(source, 4, train=False)) == ALL


@pytest.mark.parametrize("layout", LAYOUTS)
def test_targets_have_the_places_of_their_frames(folder, layout):
    task = E.Detection(E.ToImage(), layout=layout)
    for batch in loader(sequences(folder), task=task):
        rows_of(batch)
        targets, labelled = batch["targets"], batch["is_labelled"]
        if layout == "yolo":
            assert targets["batch_idx"].tolist() == labelled.flatten().nonzero()[:, 0].tolist()
        elif layout == "padded":
            assert torch.equal(targets["mask"].any(2), labelled)
            assert torch.equal(targets["box_times"][targets["mask"]], batch["start"][labelled] + 900)
        else:
            times = [[target["box_times"].tolist() for target in row] for row in targets]
            starts = zip(batch["start"].tolist(), labelled.tolist(), strict=True)
            assert times == [[[start + 900] * has for start, has in zip(*row, strict=True)] for row in starts]
    assert task.make_plan(fd.protocol.Setting()).draw(batch, None).width > 0


@pytest.mark.parametrize("indexed", [False, True])
def test_a_split_is_the_same_before_and_after(folder, tmp_path, indexed):
    slices = E.Sliced(folder, SLICER, metadata_path=tmp_path if indexed else None)
    before = [served(loader(E.Sequences(part, 4))) for part in slices.split(0.5, 0.5)]
    assert before == [served(loader(part)) for part in E.Sequences(slices, 4).split(0.5, 0.5)]
    assert all(before) and sorted(before[0] + before[1]) == ALL


@pytest.mark.parametrize("indexed", [False, True])
def test_a_damaged_recording_is_named_or_skipped(tmp_path, indexed):
    folder = write_files(tmp_path / "data")
    write(folder / "r4.dat", (folder / "r4.dat").read_bytes()[:-3])
    source = sequences(folder, metadata_path=tmp_path / "index" if indexed else None)
    with pytest.raises(fd.DataError, match=r"r4\.dat"):
        list(loader(source))
    skipping = loader(source, on_error="skip")
    assert served(skipping) == [own for own in ALL if own != (4, 17)] and len(skipping.skipped) == 1


def test_a_changed_filter_is_noticed_on_resume(folder):
    stopped = loader(sequences(folder).filter(bool))
    list(islice(stopped, 2))
    resumed = loader(sequences(folder).filter(lambda sample: sample["start"] > 0))
    resumed.load_state_dict(stopped.state_dict())
    with pytest.raises(fd.DataError, match="no longer those"):
        list(resumed)


def test_ranks_without_a_process_group_share_the_recordings(folder):
    each = [served(loader(sequences(folder), rank=rank, world_size=2)) for rank in range(2)]
    assert all(each) and sorted(each[0] + each[1]) == ALL


def test_what_cannot_be_a_sequence_is_refused(folder, tmp_path):
    slices, reversing = (
        E.Sliced(folder, SLICER),
        E.Classification(E.ToImage(), augment_events=E.RandomTimeReversal()),
    )
    for message, make in {
        "takes slices": lambda: E.Sequences(E.Recordings(folder), 4),
        "length must be": lambda: E.Sequences(slices, 0),
        "metadata_path": lambda: E.Sequences(slices, 4, random_share=0.5),
        "below 1": lambda: E.Sequences(slices, 4, random_share=1),
        "cannot have weights": lambda: E.Sequences(fd.Mix([slices, slices], weights=[1, 2]), 4),
        "Mix the slices": lambda: fd.Mix([sequences(folder), sequences(folder)]),
        "in sequences already": lambda: E.Sequences(sequences(folder), 4),
        "as its task": lambda: loader(sequences(folder), task=None),
        "RandomTimeReversal": lambda: loader(sequences(folder), task=reversing),
        "batch_size of 2": lambda: list(loader(sequences(folder, 4, 0.5, metadata_path=tmp_path), 1)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            make()


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.trained.append(batch)
        return self.weight * batch["frames"].mean()

    def validation_step(self, batch):
        self.validated.append(batch)

    def predict_step(self, batch):
        return batch["key"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, devices, checkpoint=None, save=None, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    strategy = "ddp" if devices > 1 else "auto"
    trainer = pl.Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, num_sanity_val_steps=0, **quiet, **options
    )
    model = Recorder()
    data = fd.DataModule(sequences(folder), sequences(folder), batch_size=2, task=TASK, num_workers=1)
    trainer.fit(model, data, ckpt_path=checkpoint)
    if save:
        trainer.save_checkpoint(save)
    return model.trained, model.validated


def test_two_ranks_train_validate_and_resume(folder, tmp_path):
    path = tmp_path / "stopped.ckpt"

    def job():
        whole, head = (
            fit(folder, 2, max_epochs=1),
            fit(folder, 2, save=path, max_steps=2, limit_val_batches=0),
        )
        return *whole, head[0], fit(folder, 2, path, max_epochs=1)[0]

    trained, validated, heads, tails = zip(*run_ranks(job, 2), strict=True)
    for ranks in (trained, validated):
        assert len(ranks[0]) == len(ranks[1]) and sorted(served(ranks[0]) + served(ranks[1])) == ALL
    assert any(batch["is_pad"].all() for rank in validated for batch in rank)
    assert all(equal(heads[rank] + tails[rank], trained[rank]) for rank in range(2))
    alone, _ = fit(folder, 1, path, max_epochs=1)
    assert sorted(served(heads[0]) + served(heads[1]) + served(alone)) == ALL


def test_predictions_carry_the_slices_keys(folder):
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    data = fd.DataModule(predict=sequences(folder), batch_size=2, task=TASK, num_workers=0)
    keys = [key for batch in trainer.predict(Recorder(), data) for row in batch for key in row if key]
    assert sorted(keys) == sorted(f"r{r}.dat#{n}" for r, n in ALL)


def test_an_index_that_does_not_say_what_is_labelled_is_built_again(folder, tmp_path):
    expected = list(loader(sequences(folder, 3, 0.5, metadata_path=tmp_path), 4))
    (path,) = tmp_path.iterdir()
    with np.load(path) as stored:
        older = {name: stored[name] for name in ("version", "rows", "places")}
    with path.open("wb") as file:
        np.savez(file, **older)
    assert equal(list(loader(sequences(folder, 3, 0.5, metadata_path=tmp_path), 4)), expected)
