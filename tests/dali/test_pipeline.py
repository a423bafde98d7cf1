"""fd.dali.Pipeline around real DALI pipelines, in CPU mode."""

import functools
import gc
import itertools
import pickle

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from nvidia.dali import fn, pipeline_def
from PIL import Image

import flash_data as fd
from tests.support.ranks import run_ranks

COUNT = 23
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for index in range(COUNT):
        Image.new("RGB", (12, 8 + index % 3), (index * 10,) * 3).save(folder / f"{index}.png")
    return [str(folder / f"{index}.png") for index in range(COUNT)]


@pipeline_def
def numbered(files, shard_id, num_shards, shuffle, use_gpu, reader=()):
    options = dict(reader) or {"random_shuffle": shuffle, "initial_fill": 8}
    encoded, ids = fn.readers.file(
        files=files, labels=list(range(len(files))), shard_id=shard_id, num_shards=num_shards, **options
    )
    whole = fn.decoders.image(encoded, device="mixed" if use_gpu else "cpu")
    return fn.resize(whole, size=(4, 4)), ids, fn.random.uniform(), whole


def source_of(files, kwargs=None, **options):
    outputs = ["image", "id", "noise", "whole"]
    return fd.dali.Pipeline(numbered, outputs=outputs, kwargs={"files": files, **(kwargs or {})}, **options)


def ids_of(batches):
    return [batch["id"].flatten().tolist() for batch in batches]


def trace(batches):
    return [(batch["id"].flatten().tolist(), batch["noise"].tolist()) for batch in batches]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


@pytest.mark.parametrize(
    "reader", [{}, {"shuffle_after_epoch": True}, {"random_shuffle": True, "pad_last_batch": True}]
)
def test_every_epoch_has_each_sample_once_in_a_new_order(files, reader):
    loader = fd.Loader(source_of(files, {"reader": reader}), 5)
    epochs = [ids_of(loader) for _ in range(3)]
    assert len(loader) == 5
    for epoch in epochs:
        assert sorted(flat(epoch)) == list(range(COUNT))
        assert list(map(len, epoch)) == [5, 5, 5, 4, 4]
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize(
    ("count", "world", "size"), [(23, 2, 4), (17, 2, 4), (9, 2, 4), (23, 3, 7), (3, 3, 2), (16, 2, 4)]
)
def test_ranks_take_equal_steps_without_padding(files, count, world, size):
    for epoch in (0, 1):
        ranks = []
        for rank in range(world):
            loader = fd.Loader(source_of(files[:count]), size, rank=rank, world_size=world)
            loader.set_epoch(epoch)
            ranks.append(ids_of(loader))
            assert len(ranks[-1]) == -(-count // (world * size))
        assert sorted(flat(flat(ranks))) == list(range(count))
        assert all(0 < len(batch) <= size for batch in flat(ranks))


def test_drop_last_gives_full_batches(files):
    loader = fd.Loader(source_of(files), 5, drop_last=True)
    assert list(map(len, ids_of(loader))) == [5] * 4
    assert len(loader) == 4


def test_an_epoch_does_not_depend_on_abandoned_ones_or_threads(files):
    whole, cut = fd.Loader(source_of(files), 4, num_workers=1), fd.Loader(source_of(files), 4, num_workers=3)
    list(whole)
    next(iter(cut))
    cut.set_epoch(1)
    expected = trace(whole)
    assert trace(cut) == expected
    other = fd.Loader(source_of(files), 4, seed=1)
    other.set_epoch(1)
    assert trace(other) != expected


@pytest.mark.parametrize("options", [{}, {"exec_dynamic": False}, {"prefetch_queue_depth": 1}])
def test_batches_outlive_the_pipeline_unchanged(files, options):
    loader = fd.Loader(source_of(files, options), 2)
    held = list(loader) + list(loader)
    loader.close()
    gc.collect()
    assert len(held) == 24
    for batch in held:
        for number, small, whole in zip(batch["id"], batch["image"], batch["whole"], strict=True):
            assert (small == 10 * number).all() and (whole == 10 * number).all()


@pytest.mark.parametrize("options", [{}, {"enable_checkpointing": False}])
def test_resumes_at_every_step(files, options):
    loader = fd.Loader(source_of(files, options), 4)
    loader.set_epoch(1)
    states, expected = [], []
    for batch in loader:
        expected += trace([batch])
        states.append(loader.state_dict())
    for done, state in enumerate(states[:-1], 1):
        resumed = fd.Loader(source_of(files, options), 4)
        resumed.load_state_dict(state)
        assert trace(resumed) == expected[done:]


def test_resuming_on_other_data_is_refused(files):
    loader = fd.Loader(source_of(files), 2)
    batches = iter(loader)
    for _ in range(9):
        next(batches)
    resumed = fd.Loader(source_of(files[:-1]), 2)
    with pytest.raises(ValueError, match="checkpoint"):
        resumed.load_state_dict(loader.state_dict())
        list(resumed)


def test_ragged_outputs(files):
    batch = next(iter(fd.Loader(source_of(files, ragged=["id"]), 3, train=False)))
    assert [tuple(image.shape) for image in batch["whole"]] == [(8, 12, 3), (9, 12, 3), (10, 12, 3)]
    assert batch["image"].shape == (3, 4, 4, 3)
    assert isinstance(batch["id"], list)


def test_batches_take_no_task_unless_collated(files):
    class Summing(fd.Task):
        def prepare(self, sample):
            raise AssertionError("DALI has done this")

        def collate(self, samples):
            return sum(int(sample["id"]) for sample in samples)

        def on_device(self, batch):
            return -batch

    def first(source, task=None):
        return next(iter(fd.Loader(source, 4, task=task, train=False, device="cpu")))

    assert first(source_of(files))["id"].flatten().tolist() == [0, 1, 2, 3]
    assert first(source_of(files).map(lambda batch: batch["id"].sum())) == 6
    assert first(source_of(files, collate=True), Summing()) == -6
    with pytest.raises(ValueError, match="takes collate=True"):
        first(source_of(files), Summing())


@pipeline_def
def external(shard_id, num_shards, epoch):
    def batches():
        for start in range(shard_id * 2, 10, num_shards * 2):
            yield [np.full(number % 3, number + 100 * epoch) for number in (start, start + 1)]

    return fn.external_source(batches())


def test_external_sources_end_their_own_epoch_and_resume_by_skipping():
    def values(batches):
        return [[row.tolist() for row in batch["x"]] for batch in batches]

    loader = fd.Loader(fd.dali.Pipeline(external, outputs=["x"]), 2)
    assert values(loader) == [[[], [1]], [[2, 2], []], [[4], [5, 5]], [[], [7]], [[8, 8], []]]
    batches = iter(loader)
    assert values([next(batches)]) == [[[], [101]]]
    resumed = fd.Loader(fd.dali.Pipeline(external, outputs=["x"]), 2)
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == values(batches)


@pipeline_def
def single_samples(count, kind):
    def sample_at(info):
        if info.idx_in_epoch >= count:
            raise StopIteration
        return np.int32([info.idx_in_epoch])

    source = (np.int32([number]) for number in range(count)) if kind == "generator" else sample_at
    return fn.external_source(source, batch=False, parallel=kind == "parallel")


@pytest.mark.timeout(120)
@pytest.mark.parametrize("kind", ["generator", "function", "parallel"])
def test_the_last_samples_of_an_external_source_are_not_dropped_unasked(kind):
    def read(count, **options):
        source = fd.dali.Pipeline(single_samples, outputs=["id"], kwargs={"count": count, "kind": kind})
        return flat(ids_of(fd.Loader(source, 4, **options)))

    assert read(12) == read(14, drop_last=True) == list(range(12))
    with pytest.raises(ValueError, match="would drop the last samples"):
        read(14)


@pytest.mark.timeout(60)
def test_a_forked_worker_leaves_an_earlier_pipeline_in_the_garbage_alone():
    @pipeline_def
    def collecting():
        def sample_at(info):
            gc.collect()
            if info.idx_in_epoch >= 4:
                raise StopIteration
            return np.int32([info.idx_in_epoch])

        return fn.external_source(sample_at, batch=False, parallel=True)

    gc.disable()
    try:
        circle = [single_samples(4, "function", batch_size=1, num_threads=8, device_id=None)]
        circle[0].build()
        circle.append(circle)
        del circle
        assert ids_of(fd.Loader(fd.dali.Pipeline(collecting, outputs=["id"]), 4)) == [[0, 1, 2, 3]]
    finally:
        gc.enable()


def test_a_used_up_iterator_is_not_an_empty_epoch():
    @pipeline_def
    def once(batches):
        return fn.external_source(batches)

    kwargs = {"batches": iter([np.zeros((2, 1))] * 3)}
    loader = fd.Loader(fd.dali.Pipeline(once, outputs=["x"], kwargs=kwargs), 2)
    assert len(list(loader)) == 3
    with pytest.raises(ValueError, match="one-shot"):
        list(loader)


@pipeline_def
def unsharded(files):
    _, ids = fn.readers.file(files=files, labels=list(range(len(files))), name="all")
    return fn.python_function(ids, function=lambda x: x)


def test_plain_functions_and_partials_work(files):
    def plain(batch_size, num_threads):
        return unsharded(files, batch_size=batch_size, num_threads=num_threads)

    for factory in (plain, functools.partial(unsharded, files=files)):
        loader = fd.Loader(fd.dali.Pipeline(factory, outputs=["id"], reader_name="all"), 4)
        assert flat(ids_of(loader)) == list(range(COUNT))


def test_mistakes_are_named(files):
    def run(factory=unsharded, outputs=("id",), kwargs=None, reader_name=None, **options):
        kwargs = {"files": files} if kwargs is None else kwargs
        source = fd.dali.Pipeline(factory, outputs=outputs, kwargs=kwargs, reader_name=reader_name)
        return list(fd.Loader(source, 4, **options))

    with pytest.raises(ValueError, match="`shard_id` and `num_shards`"):
        run(rank=0, world_size=2)
    with pytest.raises(ValueError, match="1 outputs"):
        run(outputs=["a", "b"])
    with pytest.raises(ValueError, match=r"no reader named 'x', only \['all'\]"):
        run(reader_name="x")
    with pytest.raises(ValueError, match="'batch_size' out of kwargs"):
        run(kwargs={"batch_size": 3})
    with pytest.raises(TypeError, match="uncalled"):
        run(unsharded(files))
    with pytest.raises(TypeError, match="pipeline_def"):
        run(lambda files: None)


def test_dalis_own_objects_are_not_taken_for_samples(files):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    built = unsharded(files, batch_size=4, num_threads=1, device_id=None)
    for given in (unsharded, built, DALIGenericIterator(built, ["id"], reader_name="all")):
        with pytest.raises(TypeError, match=r"fd\.dali\.Pipeline"):
            fd.as_source(given)


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("seeded", ["reader", "noise"])
def test_a_fixed_seed_that_would_repeat_an_epoch_is_refused(files, seeded, shuffles):
    @pipeline_def
    def fixed():
        seeds = {"reader": None, "noise": None, seeded: 7}
        _, number = fn.readers.file(files=files, random_shuffle=shuffles, seed=seeds["reader"], name="all")
        return number, fn.random.uniform(seed=seeds["noise"])

    source = fd.dali.Pipeline(fixed, outputs=["id", "noise"])
    assert len(list(fd.Loader(source, 8, train=False))) == 3
    if seeded == "reader" and not shuffles:
        assert len(list(fd.Loader(source, 8))) == 3
    else:
        with pytest.raises(ValueError, match="same in every epoch"):
            list(fd.Loader(source, 8))


def test_bad_data_is_a_data_error_and_a_bug_is_not(files, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"no image at all")
    with pytest.raises(fd.DataError, match=r"decoders\.image failed"):
        list(fd.Loader(source_of([*files, str(tmp_path / "bad.png")]), 4))
    damaged = source_of([*files[:5], str(tmp_path / "bad.png"), *files[6:]])
    skipping = fd.Loader(damaged, 4, train=False, on_error="skip")
    assert flat(ids_of(skipping)) == [*range(4), *range(8, COUNT)]
    assert len(skipping.skipped) == 1

    @pipeline_def
    def buggy():
        return fn.reshape(fn.readers.file(files=files)[1], shape=[5])

    with pytest.raises(RuntimeError, match="reshape"):
        list(fd.Loader(fd.dali.Pipeline(buggy, outputs=["x"]), 4, on_error="skip"))


def test_pickles_after_use(files):
    source = source_of(files)
    assert len(fd.Loader(source, 4)) == 6
    assert trace(fd.Loader(pickle.loads(pickle.dumps(source)), 4)) == trace(fd.Loader(source, 4))


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = {}, {}

    def training_step(self, batch):
        self.trained.setdefault(self.current_epoch, []).extend(trace([batch]))
        return self.weight * batch["noise"].sum()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.setdefault(self.current_epoch, []).extend(ids_of([batch]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(files, batch_size=4, ckpt_path=None, **options):
    model = Recorder()
    data = fd.DataModule(source_of(files), source_of(files), batch_size=batch_size)
    options.setdefault("enable_checkpointing", False)
    pl.Trainer(**QUIET, **options).fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model.trained, model.validated


def test_trainer_sanity_check_limits_and_resume(files, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=9, save_top_k=-1)
    trained, validated = fit(files, max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    for epoch in range(3):
        assert sorted(flat(ids for ids, _ in trained[epoch])) == flat(validated[epoch]) == list(range(COUNT))
    limited, cut = fit(files, max_epochs=3, limit_train_batches=2, limit_val_batches=3)
    assert limited == {epoch: batches[:2] for epoch, batches in trained.items()}
    assert cut == {epoch: batches[:3] for epoch, batches in validated.items()}
    resumed, _ = fit(files, max_epochs=3, ckpt_path=tmp_path / "step=9.ckpt")
    assert resumed == {1: trained[1][3:], 2: trained[2]}


def test_two_ranks_train_in_step_and_validate_exactly(files):
    def both():
        return [
            fit(files[:n], size, max_epochs=2, devices=2, strategy="ddp") for n, size in ((17, 4), (5, 1))
        ]

    results = run_ranks(both, 2)
    for case, (count, steps) in enumerate([(17, 3), (5, 3)]):
        for epoch in range(2):
            trained = [rank[case][0][epoch] for rank in results]
            assert list(map(len, trained)) == [steps, steps]
            seen = flat(ids for ids, _ in flat(trained))
            assert set(seen) == set(range(count)) and len(seen) == count + case  # batch size 1 repeats one
            assert sorted(flat(flat(rank[case][1][epoch] for rank in results))) == list(range(count))


@pytest.mark.gpu
def test_outputs_stay_on_the_gpu(files):
    batches = list(fd.Loader(source_of(files), 4, device="cuda"))
    assert sorted(flat(ids_of(batches))) == list(range(COUNT))
    for batch in batches:
        assert batch["image"].is_cuda
        assert torch.equal(batch["image"][:, 0, 0, 0].int(), 10 * batch["id"].flatten())
