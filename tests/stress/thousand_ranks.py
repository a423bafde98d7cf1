"""The loader's epoch on 1,024 ranks in one process, with 100,000 uneven shards and two resizes."""

import gc
import sys
import threading
from unittest import mock

import numpy as np

from flash_data.loading.plan import shards
from flash_data.loading.run import sharded
from tests.support.simulation import Numbers, simulate

RANKS, SHARDS, BATCH, WINDOW = 1024, 100_000, 32, 2048


def once_for_all_ranks(function, key):
    """Every rank works out the same from the same arguments, which here would take 1,024 times as long."""
    results, lock = {}, threading.Lock()

    def shared(*arguments):
        with lock:
            if (name := key(*arguments)) not in results:
                results[name] = function(*arguments), arguments  # kept, so that their ids stay theirs
            return results[name][0]

    return shared


def check(outcomes, total):
    served = np.concatenate([batch for outcome in outcomes for rank in outcome.steps for batch in rank])
    assert np.array_equal(np.sort(served), np.arange(total)), "samples were lost or repeated"
    for outcome in outcomes:
        sizes = np.array(outcome.sizes)
        assert 1 <= sizes.min() <= sizes.max() <= BATCH, "a batch is empty or too large"


def main():
    gc.disable()  # each pass would scan every rank's records
    sys.setswitchinterval(1)  # or 2,000 threads would spend their time asking for the GIL
    rng = np.random.default_rng(0)
    counts = rng.lognormal(4.5, 0.8, SHARDS).astype(int).tolist()
    total = sum(counts)
    in_bytes = [int(count * 100_000 * rng.uniform(0.9, 1.1)) for count in counts]
    print(f"{total:,} samples in {SHARDS:,} shards of {min(counts)} to {max(counts)}")

    def run(sizes, ranks, **options):
        gc.collect()
        deal = once_for_all_ranks(shards.deal, lambda sizes, wanted, ranks, lanes, key: (ranks, key))
        again = once_for_all_ranks(shards.Progress.dealt_again, lambda *_: None)
        tally = once_for_all_ranks(shards.tally, lambda windows: id(windows[0]))
        state = once_for_all_ranks(shards.Progress.round_state, lambda self: self.round)
        plan = once_for_all_ranks(sharded.plan_round, lambda counts, *_: id(counts))
        with (
            mock.patch.multiple(sharded, tally=tally, plan_round=plan),
            mock.patch.object(shards.Progress, "round_state", state),
            mock.patch.object(shards, "deal", deal),
            mock.patch.object(shards.Progress, "dealt_again", lambda *a: shards.replace(again(*a))),
        ):
            return simulate(Numbers(counts, sizes, lanes=64), ranks, BATCH, WINDOW, keep=np.array, **options)

    for name, sizes in [("known", in_bytes), ("unknown", [None] * SHARDS)]:
        whole = run(sizes, RANKS)
        check([whole], total)
        assert len(whole.sizes) == -(-total // (RANKS * BATCH))
        print(f"byte sizes {name}: {whole.handed_over / total:.2%} of records handed over", flush=True)
    first = run(in_bytes, RANKS, most=150)
    second = run(in_bytes, 768, start=first.position, most=50)
    check([first, second, run(in_bytes, RANKS, start=second.position)], total)
    print(
        f"state as JSON: {first.state_bytes / 1000:.0f} kB; after a resize {second.state_bytes / 1000:.0f} kB"
    )


if __name__ == "__main__":
    main()
