"""Tables and padded draws, over shards."""

import numpy as np
import pyarrow as pa
import pytest
from replay.model import is_padding, row
from replay.test_arrow import ORDER, in_chunks, steps
from samples import assert_same

import obswire as ow

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_tables_go_in_and_come_out_and_windows_are_padded(shards):
    options = {"steps": 200, "order": ORDER, "alpha": 1, "optional": "note", "seed": 0}
    with ow.SharedReplay(shards=shards, **options) as replay:
        assert ow.to_arrow(replay).shape == (0, 0)
        table = in_chunks(steps(7), steps(33, 7))
        replay.extend(table, priorities=np.arange(40) != 8)
        replay.extend(in_chunks(steps(20, 40), steps(20, 60)).to_reader())
        bad = in_chunks(steps(1, 80), steps(1, 81))
        bad = bad.set_column(0, "obs", pa.chunked_array([[[1.0] * 3], [[1.0]]]))
        with pytest.raises(ow.ShapeError, match=r"steps\['obs'\] has shape"):
            replay.extend(bad)
        found = ow.from_arrow(ow.to_arrow(replay).drop_columns("image").sort_by("reward"))
        assert_same(found, steps(80))

        def check(drawn):
            first = drawn.value["reward"][:, 0] * 2
            numbers = first[:, None] + np.arange(3)
            assert 8 not in first and set(first % 5) == {0, 1, 2, 3, 4}
            assert (drawn.mask == (numbers // 5 == first[:, None] // 5)).all()
            assert (drawn.value["obs"][..., 0] == numbers * drawn.mask).all()
            assert all(is_padding(row(drawn.value, tuple(at))) for at in np.argwhere(~drawn.mask))

        check(replay.draw(64, length=3, pad=True))
        # Now the shards differ in their keys, so their draws are joined in another way.
        replay.extend(in_chunks(steps(5, 80) | {"note": np.ones(5)}))
        check(next(replay.draws(64, length=3, pad=True, prefetch=0)))
