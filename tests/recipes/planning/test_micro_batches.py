import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes.core.run import MicroBatchLimit
from recipes.planning.micro_batches import StepOrder, largest_divisible_micro_batch, split_step

pytestmark = pytest.mark.quick
LIMITS = st.builds(MicroBatchLimit, tokens=st.none() | st.integers(1, 200), rows=st.none() | st.integers(1, 5))


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=30),
    st.integers(1, 5),
    LIMITS,
    st.sampled_from(["padded", "flat"]),
)
def test_every_row_is_in_one_pass_within_the_limit(widths, world_size, limit, form):
    limit.form = form
    ranks = split_step(widths, world_size, limit)

    passes = [rows for rank in ranks for rows in rank]
    assert sorted(row for rows in passes for row in rows) == list(range(len(widths)))
    assert [len(rank) for rank in ranks] == [len(ranks[0])] * world_size
    for sizes in ([widths[row] for row in rows] for rows in passes if len(rows) > 1):
        assert len(sizes) <= (limit.rows or len(sizes))
        tokens = len(sizes) * max(sizes) if form == "padded" else sum(sizes)
        assert tokens <= (limit.tokens or 10**6)
    loads = [sum(widths[row] for rows in rank for row in rows) for rank in ranks]
    assert max(loads) - min(loads) <= max(widths)


def test_flat_passes_come_out_even():
    assert list(map(len, split_step([10] * 12, 1, MicroBatchLimit(tokens=100, form="flat"))[0])) == [6, 6]


def test_an_epoch_has_every_row_once_in_an_order_of_its_own():
    first, second = (list(StepOrder(11, 4, seed=0, epoch=epoch)) for epoch in (0, 1))
    assert [len(rows) for rows in first] == [4, 4, 3]
    assert sorted(row for rows in first for row in rows) == list(range(11))
    assert first != second
    assert list(StepOrder(11, 4, seed=0, epoch=1, skipped_steps=1)) == second[1:]


def test_the_pass_to_divide_need_not_be_the_longest_rows():
    assert largest_divisible_micro_batch([5000, 4000, 4000], 1, MicroBatchLimit(8192, form="flat")) == [4000, 4000]
    assert largest_divisible_micro_batch([2000, 900, 800, 700], 2, MicroBatchLimit(8192, form="flat")) == [
        900,
        800,
        700,
    ]
    assert largest_divisible_micro_batch([5000, 4000], 1, MicroBatchLimit(8192, form="flat")) == []
