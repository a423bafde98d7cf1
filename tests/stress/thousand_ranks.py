"""The ordering and hand-over logic on 1,024 simulated ranks and 100,000 uneven shards, with a resize."""

import numpy as np

from flash_data.loading.progress import Progress
from tests.support.simulation import layout, resized, simulate

RANKS, SHARDS, BATCH, WINDOW = 1024, 100_000, 32, 2048


def check(outcomes, total):
    served = np.concatenate([part for outcome in outcomes for part in outcome.served])
    assert len(served) == total, "samples were lost or repeated"
    assert np.array_equal(np.sort(served), np.arange(total)), "samples were lost or repeated"
    for outcome in outcomes:
        sizes = np.array(outcome.sizes)
        assert 1 <= sizes.min() <= sizes.max() <= BATCH, "a batch is empty or too large"


def main():
    rng = np.random.default_rng(0)
    counts = rng.lognormal(4.5, 0.8, SHARDS).astype(int).tolist()
    total = sum(counts)
    in_bytes = [int(count * 100_000 * rng.uniform(0.9, 1.1)) for count in counts]
    print(f"{total:,} samples in {SHARDS:,} shards of {min(counts)} to {max(counts)}")
    for name, sizes in [("known", in_bytes), ("unknown", [None] * SHARDS)]:
        whole = simulate(counts, Progress(layout(RANKS, BATCH, WINDOW)), sizes=sizes)
        check([whole], total)
        assert len(whole.sizes) == -(-total // (RANKS * BATCH))
        print(f"byte sizes {name}: {whole.handed_over / total:.2%} of records handed over")
    first = simulate(counts, Progress(layout(RANKS, BATCH, WINDOW)), 150, in_bytes)
    second = simulate(counts, resized(first, layout(768, BATCH, WINDOW), in_bytes), 50, in_bytes)
    third = simulate(counts, resized(second, layout(RANKS, BATCH, WINDOW), in_bytes), None, in_bytes)
    check([first, second, third], total)
    print(
        f"state as JSON: {len(first.state) / 1000:.0f} kB; after a resize {len(second.state) / 1000:.0f} kB"
    )


if __name__ == "__main__":
    main()
