import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from plugins.fast.varlen import Varlen

CPU = torch.device("cpu")
PIECES = st.sampled_from([[1], [2], [3] * 9, [4, 5] * 5])
ROWS = st.lists(
    st.lists(PIECES, min_size=1, max_size=4).map(lambda row: [t for piece in row for t in piece]),
    min_size=1,
    max_size=6,
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(ROWS, st.booleans())
def test_every_token_sees_exactly_what_comes_before_it_in_its_row(rows, shares):
    batch = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    layout = Varlen(batch, (torch.arange(batch.shape[1]) == 0).expand(batch.shape), batch > 0, shares=shares)

    ids = layout.on(CPU, "input_ids")[0]
    positions = layout.on(CPU, "position_ids")[0].tolist()
    seen = []  # for each token of the joined sequence, the tokens that it attends to
    for keys, queries in zip(layout.on(CPU, "keys").split(layout.key_lengths), layout.query_lengths, strict=True):
        for end in range(len(keys) - queries + 1, len(keys) + 1):
            seen.append(ids[keys[:end]].tolist())

    for row, places in zip(rows, layout.places.tolist(), strict=True):
        for position, place in enumerate(places[: len(row)]):
            assert seen[place] == row[: position + 1]
            assert positions[place] == position
    assert min(layout.query_lengths) > 0
    assert layout.size == len(seen) <= sum(map(len, rows))


def test_bands_bound_the_rows_times_the_longest():
    def bands(lengths):
        starts = torch.cat([torch.arange(length) == 0 for length in lengths])[None]
        layout = Varlen(starts.long(), starts, torch.ones_like(starts), shares=False)
        return [band.query_edges.tolist() for band in layout.in_bands(torch.device("cpu"))]

    assert bands([30, 10, 20]) == [[0, 30, 40, 60]]
    assert bands([100, *[2] * 6]) == [[0, 100, 102, 104, 106], [0, 2, 4, 6]]
    assert bands([*[2] * 6, 100, 2]) == [[0, 2, 4, 6, 8, 10, 12], [0, 100, 102]]
