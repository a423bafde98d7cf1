"""The Loader on real ranks."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

import flash_data as fd
from tests.support.numbers import UNEVEN, Noisy, Shards, batches, flat
from tests.support.ranks import run_ranks

SHAPES = [UNEVEN, (103,), (0, 50, 0, 1), (1,) * 13, (90, 2, 2), (4,), (24, 24, 24)]
GRID = list(itertools.product(SHAPES, (1, 2, 8), (True, False), ("unsized", "sized", "indexed", "stream")))


def source_for(counts, kind):
    total = sum(counts)
    if kind == "stream":
        return fd.Stream(lambda: iter(range(total)))
    return list(range(total)) if kind == "indexed" else Shards(counts, total if kind == "sized" else None)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_sample_once_in_equal_steps(ranks):
    def rank():
        found = []
        for counts, size, train, kind in GRID:
            with fd.Loader(
                source_for(counts, kind), size, train=train, shuffle_window=12, num_workers=0
            ) as loader:
                found.append(batches(loader))
                assert kind in ("unsized", "stream") or len(loader) == len(found[-1])
        return found

    for (counts, size, train, kind), *each in zip(GRID, *run_ranks(rank, ranks), strict=True):
        total, case = sum(counts), (counts, size, train, kind)
        repeats = -total % ranks if train and size == 1 else 0
        assert sorted(set(flat(*each))) == list(range(total)), case
        assert len(flat(*each)) == total + repeats, case
        assert all(1 <= len(batch) <= size for batch in itertools.chain(*each)), case
        if train or size > 1:
            assert {len(own) for own in each} == {math.ceil(total / (size * ranks))}, case


def test_ranks_may_have_different_workers_and_a_collective_in_each_step():
    def rank():
        runs = []
        for executor, workers in [
            ("thread", 0),
            ("process", 1),
            ("thread", 3),
            ("process", 3 * dist.get_rank()),
        ]:
            loader = fd.Loader(
                Shards(), 4, task=Noisy(), shuffle_window=8, executor=executor, num_workers=workers
            )
            runs.append([])
            for batch in itertools.chain(itertools.islice(loader, 3), loader):
                dist.all_reduce(torch.zeros(1))
                runs[-1].append(batch.tolist())
        return runs

    for runs in run_ranks(rank, 2):
        assert runs[0] == runs[1] == runs[2] == runs[3]


def test_rank_0s_state_resumes_every_rank_at_every_step():
    def rank():
        for make in (Shards, lambda: Shards((60,)), lambda: list(range(50))):
            with fd.Loader(make(), 3, task=Noisy(), shuffle_window=10, num_workers=0) as loader:
                steps = [(batch.tolist(), loader.state_dict()) for batch in loader]
                states = [[state for _, state in steps]]
                dist.broadcast_object_list(states)
                for done, state in enumerate(states[0][:-1], 1):
                    loader.load_state_dict(state)
                    assert batches(loader) == [batch for batch, _ in steps[done:]]
        return len(steps)

    assert run_ranks(rank, 3) == [6, 6, 6]


def test_every_rank_gets_the_cause_and_none_hangs():
    class Cut(Shards):
        def read(self, shard):
            if shard.start == 56:
                raise fd.DataError("it is cut short")
            return shard

    def outcome(source, **options):
        try:
            with fd.Loader(
                source, **{"batch_size": 2, "shuffle_window": 4, "num_workers": 0} | options
            ) as loader:
                return flat(batches(loader), batches(loader))
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def rank():
        me = dist.get_rank()
        return [
            outcome(Cut()),
            outcome(Shards().map(lambda number: 1 / (number - 3))),
            outcome(fd.as_source(range(50)).map(lambda number: 1 / (number - 3))),
            outcome(Shards(), seed=me),
            outcome(Shards(UNEVEN[: 4 + me])),
            outcome(Shards((1,)), train=False),
            outcome([7], train=False),
            outcome(Shards((1,))),
            outcome(Shards((5, 4)), rank=0, world_size=1, train=False),
        ]

    for cut, bug, indexed_bug, seed, data, few, few_indexed, repeated, alone in run_ranks(rank, 2):
        assert cut == "DataError: shard 2: it is cut short"
        assert "ZeroDivisionError" in bug
        assert "ZeroDivisionError" in indexed_bug
        assert "disagree on seed" in seed
        assert "disagree on data" in data
        assert "fewer samples (1) than ranks (2)" in few
        assert few_indexed == few
        assert repeated == [0, 0]
        assert alone == [*range(9), *range(9)]


def test_a_rank_that_never_comes_is_a_timeout():
    def rank():
        with fd.Loader(Shards(), 4, timeout=1) as loader:
            batches(loader)
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match="did not reach this loader within 2 s"):
                    batches(loader)
            dist.barrier()
        return True

    assert all(run_ranks(rank, 2))


def test_groups_share_a_source_each():
    def rank():
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        return batches(fd.Loader(Shards(), 4, group=groups[dist.get_rank() % 2], num_workers=0))

    found = run_ranks(rank, 4)
    assert found[0] == found[1]
    assert found[2] == found[3]
    assert sorted(flat(found[0], found[2])) == list(range(103))


def test_a_loader_made_before_its_process_group_is_still_split():
    loader = fd.Loader(Shards(), 4, on_error="skip")
    assert sorted(flat(*run_ranks(lambda: batches(loader), 2))) == list(range(103))


def test_a_fabric_loop_saves_and_resumes(tmp_path):
    def rank():
        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        loader, resumed = (fd.Loader(Shards(), 4, device=fabric.device) for _ in range(2))
        seen = batches(loader, 5)
        fabric.save(tmp_path / "state", {"loader": loader})
        fabric.load(tmp_path / "state", {"loader": resumed})
        return seen + batches(resumed)

    assert sorted(flat(*run_ranks(rank, 2))) == list(range(103))
