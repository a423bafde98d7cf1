import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flash_data as fd
from flash_data.events.sources.slice_reader import cut, read_range
from tests.events.files import events_of, random_events, same

E = fd.events
NO_TAIL = {"keep_tail": False}


def spans(slicer, count):
    return [(part["t"][0] - 100, part["t"][-1] - 100) if len(part) else () for part in slicer(ramp(count))]


def ramp(count):
    return events_of(np.arange(count) + 100)


@pytest.mark.parametrize(
    ("slicer", "count", "expected"),
    [
        (E.SliceByTime(10, **NO_TAIL), 4, [(0, 3)]),
        (E.SliceByTime(10, **NO_TAIL), 20, [(0, 9)]),
        (E.SliceByTime(10, include_incomplete=False), 24, [(0, 9), (10, 19)]),
        (E.SliceByTime(10, include_incomplete=True, **NO_TAIL), 21, [(0, 9), (10, 19)]),
        (E.SliceByTime(10, 4, **NO_TAIL), 24, [(0, 9), (6, 15), (12, 21)]),
        (E.SliceByTime(7.5, **NO_TAIL), 26, [(0, 7), (8, 14), (15, 22)]),
        (E.SliceByTime(30, start_time=85, **NO_TAIL), 101, [(0, 14), (15, 44), (45, 74)]),
        (E.SliceByTime(60, end_time=300, **NO_TAIL), 101, [(0, 59), (60, 100), ()]),
        (E.SliceByTimeBins(3, **NO_TAIL), 21, [(0, 5), (6, 11), (12, 17)]),
        (E.SliceByTimeBins(4, 0.5, **NO_TAIL), 101, [(0, 37), (19, 56), (38, 74), (57, 93)]),
        (E.SliceByEventCount(10, 4, **NO_TAIL), 21, [(0, 9), (6, 15)]),
        (E.SliceByEventCount(10, **NO_TAIL), 4, [(0, 3)]),
        (E.SliceByEventBins(3, **NO_TAIL), 11, [(0, 2), (3, 5), (6, 8)]),
        (E.SliceByEventBins(4, 0.5, **NO_TAIL), 101, [(0, 36), (18, 54), (36, 72), (54, 90)]),
        (E.SliceAtIndices([0, 5], [3, 200]), 101, [(0, 2), (5, 100)]),
        (E.SliceAtTimePoints([0, 150, 105], [103, 300, 110]), 101, [(0, 2), (50, 100), (5, 9)]),
    ],
    ids=repr,
)
def test_the_slices_that_tonic_gives(slicer, count, expected):
    assert spans(slicer, count) == expected


def test_the_tail_is_kept_by_default():
    assert spans(E.SliceByTime(10), 21) == [(0, 9), (10, 19), (20, 20)]
    assert spans(E.SliceByTime(10), 20) == [(0, 9), (10, 19)]
    assert spans(E.SliceByTime(10, start_time=80, end_time=115), 50) == [(), (), (0, 9), (10, 14)]
    assert spans(E.SliceByTime(5, overlap=-5), 18) == [(0, 4), (10, 14)]
    assert spans(E.SliceByTimeBins(3, 0.5), 20) == [(0, 9), (5, 14), (10, 19)]
    assert spans(E.SliceByEventCount(10), 21) == [(0, 9), (10, 19), (20, 20)]
    assert spans(E.SliceByEventBins(3), 11) == [(0, 3), (4, 7), (8, 10)]


def slicers(overlap, keep_tail):
    tail = {"keep_tail": st.just(keep_tail)}
    return st.one_of(
        st.floats(20, 400).map(lambda window: E.SliceByTime(window, overlap * window, keep_tail=keep_tail)),
        st.integers(1, 99).map(
            lambda count: E.SliceByEventCount(count, int(overlap * count), keep_tail=keep_tail)
        ),
        st.builds(E.SliceByTimeBins, st.integers(1, 20), st.just(overlap), **tail),
        st.builds(E.SliceByEventBins, st.integers(1, 20), st.just(overlap), **tail),
    )


recordings = st.builds(
    random_events,
    st.integers(0, 300),
    st.integers(0, 99),
    st.integers(1, 999),
    start=st.sampled_from([0, 10**15]),
)


@given(slicers(0, True), recordings)
def test_slices_without_overlap_are_the_recording(slicer, events):
    assert b"".join(part.tobytes() for part in slicer(events)) == events.tobytes()


@given(slicers(0.4, True), recordings)
def test_overlapping_slices_lose_no_event(slicer, events):
    assert {event for part in slicer(events) for event in part.tolist()} == set(events.tolist())


@pytest.mark.parametrize(
    "choices",
    [
        slicers(0, True),
        slicers(0.4, False),
        st.sampled_from(
            [
                E.SliceByTime(50, -30, start_time=200, end_time=800),
                E.SliceAtIndices([200, 5, 90, 900], [250, 100, 90, 901]),
                E.SliceAtTimePoints([700, 20, 5000], [900, 300, 6000]),
                E.SliceAtTimePoints([], []),
            ]
        ),
    ],
)
@given(data=st.data(), events=recordings, size=st.integers(5, 80))
def test_streaming_resuming_and_seeking_equal_slicing_at_once(choices, data, events, size):
    def pieces(cursor):
        return (
            (events[at : at + size], (at,)) for at in range(cursor[0] if cursor else 0, len(events), size)
        )

    slicer = data.draw(choices)
    cuts = list(cut(pieces, slicer))
    assert [one.data for one in cuts] == [part.tobytes() for part in slicer(events)]
    for one in cuts[:: len(cuts) // 4 + 1]:
        assert [again[:5] for again in cut(pieces, slicer, one.resume)] == [c[:5] for c in cuts[one.number :]]
        assert read_range(pieces, one.piece, one.first, len(one.data) // events.itemsize) == one.data


def test_a_slice_comes_before_the_rest_is_read_and_old_pieces_are_let_go():
    import weakref

    alive = []

    def pieces(cursor):
        for number in range(100):
            alive.append(weakref.ref(events := events_of(np.arange(10) + 10 * number)))
            yield events, (number,)

    for one in cut(pieces, E.SliceByTime(25, overlap=5)):
        assert len(alive) <= 2 * one.number + 3
        assert sum(piece() is not None for piece in alive) <= 4


def test_reset_time_leaves_the_source_alone():
    events = ramp(25)
    slices, targets = E.SliceByTime(10, overlap=2, reset_time=True).slice(events, "label")
    assert [part["t"][0] for part in slices] == [0, 0, 0]
    assert same(events, ramp(25))
    assert targets == "label"


def test_unsorted_times_and_absurd_origins_are_errors():
    with pytest.raises(fd.DataError, match="not sorted"):
        E.SliceByTime(10)(events_of([3, 2]))
    with pytest.raises(fd.DataError, match="start_time"):
        E.SliceByTime(1000, start_time=0)(events_of([10**15]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: E.SliceByTime(0.05),
        lambda: E.SliceByTime(10, 10),
        lambda: E.SliceByTime(10, start_time=5, end_time=5),
        lambda: E.SliceByTimeBins(3, 1),
        lambda: E.SliceByEventCount(2.5),
        lambda: E.SliceAtIndices([-1], [3]),
        lambda: E.SliceAtTimePoints([1, 2], [3]),
    ],
)
def test_impossible_arguments(make):
    with pytest.raises(ValueError):
        make()
