"""Tables into a buffer, and a buffer or a draw as a table."""

import uuid
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import assert_same
from support import run_program

import obswire as ow
from obswire._batch.tables import shortcuts
from obswire._batch.tables.reading import read_table

ORDER = ("episode", "t")


def steps(count, first=0):
    t = np.arange(first, first + count)
    obs = np.float32(t[:, None] + np.arange(3))
    return {"obs": obs, "reward": t / 2, "done": t % 5 == 4, "episode": t // 5, "t": t % 5}


def held(replay):
    return ow.stack(replay)


def in_chunks(*parts):
    """A table whose chunks are too large to be combined."""
    return pa.concat_tables(
        ow.to_arrow(part | {"image": np.zeros((len(part["t"]), 2**16), "u1")}) for part in parts
    )


def pandas_writes(value, path):
    frame = pytest.importorskip("pandas").DataFrame(value | {"obs": list(value["obs"])})
    frame.set_axis(range(99, 0, -1)[: len(frame)]).sort_values(list(ORDER)).to_parquet(path)
    return frame


def polars_writes(value, path):
    frame = pytest.importorskip("polars").DataFrame(value)
    frame.write_parquet(path)
    return frame


def duckdb_writes(value, path):
    relation = (
        pytest.importorskip("duckdb")
        .connect()
        .sql("""
        SELECT [i, i + 1, i + 2]::FLOAT[] AS obs, i / 2 AS reward, i % 5 = 4 AS done,
            i // 5 AS episode, i % 5 AS t FROM range(12) AS steps(i)
    """)
    )
    relation.write_parquet(str(path))
    return relation


@pytest.mark.parametrize("write", [pandas_writes, polars_writes, duckdb_writes])
def test_another_librarys_frame_and_file_fill_a_buffer(write, tmp_path):
    frame = write(steps(12), path := tmp_path / "steps.parquet")
    for source in frame, pq.read_table(path), pq.ParquetFile(path).iter_batches(5):
        replay = ow.ReplayBuffer(steps=20, order=ORDER)
        replay.extend(source)
        assert_same(held(replay), steps(12))


@pytest.mark.exhaustive
@pytest.mark.own_ray
def test_what_ray_data_wrote_fills_a_buffer(tmp_path):
    pytest.importorskip("pandas")
    program = """
        import sys
        import numpy as np, ray, ray.data
        import obswire as ow

        ray.init("local", num_cpus=1, object_store_memory=100 * 2**20, include_dashboard=False)
        images = np.arange(48, dtype="u1").reshape(4, 2, 2, 3)
        data = ray.data.from_numpy(images)
        data.write_parquet(sys.argv[1])
        replay = ow.ReplayBuffer(steps=9)
        replay.extend(data.iter_batches(batch_size=3, batch_format="pyarrow"))
        np.testing.assert_array_equal(ow.stack(replay)["data"], images, strict=True)
    """
    run_program(program, tmp_path)
    replay = ow.ReplayBuffer(steps=9)
    replay.extend(pq.read_table(tmp_path))
    assert_same(held(replay), {"data": np.arange(48, dtype="u1").reshape(4, 2, 2, 3)})


def test_the_columns_of_a_lerobot_data_set_fill_a_buffer():
    table = pa.table(
        {
            "observation.state": pa.array(steps(6)["obs"].tolist(), pa.list_(pa.float32(), 3)),
            "action": pa.array([[0.5, 1]] * 6, pa.list_(pa.float32())),
            "timestamp": np.float32([0, 0.1, 0.2] * 2),
            "frame_index": [0, 1, 2] * 2,
            "episode_index": [0, 0, 0, 1, 1, 1],
            "next.done": [False, False, True] * 2,
            "task": pa.array(["lift"] * 3 + ["push it"] * 3).dictionary_encode(),
        }
    )
    replay = ow.ReplayBuffer(steps=10, order=("episode_index", "frame_index"))
    replay.extend(table)
    assert_same(held(replay)["observation.state"], steps(6)["obs"])
    drawn = replay.draw(20, length=3).value
    assert drawn["action"].shape == (20, 3, 2) and drawn["next.done"][:, 2].all()
    assert (drawn["task"] == np.where(drawn["episode_index"], "push it", "lift")).all()


@pytest.mark.parametrize(
    "form", [lambda t: t, pa.Table.to_reader, pa.Table.to_batches, lambda t: iter(t.to_batches())]
)
def test_priorities_go_with_their_rows(form):
    table = in_chunks(steps(2), steps(3, 2), steps(1, 5))
    replay = ow.ReplayBuffer(steps=9, alpha=1, order=ORDER)
    replay.extend(form(table), priorities=[0, 0, 0, 1, 0, 0])
    assert len(replay) == 6 and set(replay.sample(20)["t"]) == {3}
    for count in 5, 7:
        with pytest.raises(ow.ShapeError, match=f"{count} priorities, and the table has"):
            ow.ReplayBuffer(steps=9, alpha=1).extend(form(table), priorities=[1] * count)


def listed(*rows):
    table = in_chunks(steps(2, 5), steps(2, 7))
    return table.set_column(0, "obs", pa.chunked_array([rows[:2], rows[2:]]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (listed([1.0] * 3, [1.0] * 3, [1.0] * 3, [1.0]), r"steps\['obs'\] has shape \(1,\)"),
        (listed([1.0] * 3, [1.0] * 3, [1.0], [1.0]), r"steps\['obs'\] has shape \(1,\)"),
        (listed(*[b"png"] * 4), r"steps\['obs'\] is a bytes"),
        (in_chunks(steps(2, 5), steps(2, 6)), "two steps have episode 1 and time 1"),
        (in_chunks(steps(2, 5), steps(1, 0)), "two steps have episode 0 and time 0"),
        (in_chunks(steps(2, 5)).drop_columns("done"), r"lacks the keys \['done'\]"),
        (ow.to_arrow(ow.Sequences(steps(1), np.ones(1), [1])), r"table\['sequence_state'\]"),
        (listed(*[[1.0, None, 1.0]] * 4), r"steps\['obs'\] has None, or a table's null"),
        ("steps.parquet", "If it names Parquet files"),
        (
            ow.stack([{"obs": [1, 2], "t": 0}, {"obs": [], "t": 1}], ragged="obs"),
            r"steps\['obs'\] is Sequences",
        ),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(table, message):
    replay = ow.ReplayBuffer(steps=3, order=ORDER)
    replay.extend(in_chunks(steps(3)))
    before = held(replay)
    with pytest.raises((ValueError, TypeError), match=message):
        replay.extend(table)
    assert_same(held(replay), before)


@pytest.mark.parametrize("kind", ["dataset", "scanner", "file", "lazy"])
def test_what_has_yet_to_read_its_files_is_a_table_too(kind, tmp_path):
    from pyarrow import dataset

    pq.write_table(ow.to_arrow(steps(20)), path := tmp_path / "steps.parquet", row_group_size=3)
    source = {
        "dataset": lambda: dataset.dataset(tmp_path),
        "scanner": lambda: dataset.dataset(tmp_path).scanner(),
        "file": lambda: pq.ParquetFile(path),
        "lazy": lambda: pytest.importorskip("polars").scan_parquet(path),
    }[kind]
    replay = ow.ReplayBuffer(steps=99)
    replay.extend(source())
    assert_same(held(replay), steps(20))
    assert_same(ow.from_arrow(source()), steps(20))


@pytest.mark.parametrize(
    ("reward", "end"), [("next.reward", "next.done"), ("rewards", "timeouts")], ids=str
)
def test_an_n_step_draw_has_the_last_flag_of_a_data_sets_window(reward, end):
    replay = ow.ReplayBuffer(steps=9, order=ORDER, seed=0)
    replay.extend(pa.table({"episode": [0] * 3, "t": range(3), reward: [1.0] * 3, end: [0, 0, 1]}))
    drawn = replay.draw(30, n_step=ow.NStep(2, 0.5, reward=reward)).value
    found = set(zip(drawn["t"], drawn[reward], drawn[end], strict=True))
    assert found == {(0, 1.5, 0), (1, 1.5, 1), (2, 1, 1)}


def test_a_stream_is_read_piece_by_piece_and_leaves_the_newest_steps():
    replay, before, most = ow.ReplayBuffer(steps=1000), pa.total_allocated_bytes(), 0

    def batches():
        nonlocal most
        for start in range(0, 10_000, 100):
            assert len(replay) == min(start, 1000)
            most = max(most, pa.total_allocated_bytes() - before)
            yield from ow.to_arrow(steps(100, start)).take(np.arange(100)).to_batches()

    replay.extend(pa.RecordBatchReader.from_batches(ow.to_arrow(steps(1)).schema, batches()))
    assert_same(held(replay), steps(1000, 9000))
    assert 0 < most < replay.nbytes / 2


@pytest.mark.parametrize("lists", [None, pa.list_, pa.large_list])
def test_the_schema_of_many_pieces_is_read_once(lists, monkeypatch):
    table, reads = ow.to_arrow({"step": steps(100)}), []
    if lists is not None:
        obs = pa.array(steps(100)["obs"].tolist(), lists(pa.float32()))
        table = pa.table({"step": pa.table(steps(100) | {"obs": obs}).to_struct_array()})

    def counted(batch, **options):
        reads.append(len(batch))
        return read_table(batch, **options)

    monkeypatch.setattr(shortcuts, "_recent", ())
    monkeypatch.setattr(shortcuts, "read_table", counted)
    replay = ow.ReplayBuffer(steps=100)
    replay.extend(table.to_reader(max_chunksize=7))
    assert_same(held(replay), {"step": steps(100)})
    assert reads == [7]


def test_no_rows_add_nothing_and_sequences_without_state_are_steps():
    replay = ow.ReplayBuffer(steps=9, order=("sequence_id", "sequence_step"))
    replay.extend(ow.to_arrow(steps(0)))
    replay.extend(ow.to_arrow(replay))
    replay.extend(ow.to_arrow(ow.Sequences({"token": np.arange(4)}, None, [1, 0, 3])))
    assert replay.draw(1, length=3).value["token"].tolist() == [[1, 2, 3]]


Pair = namedtuple("Pair", "left right")


@dataclass
class Step:
    obs: Pair
    agents: dict


def test_recorded_steps_take_the_containers_of_those_held():
    step = Step(Pair(np.ones(2), np.int8(1)), {(0, 1): np.ones(1)})
    replay = ow.ReplayBuffer(steps=9)
    replay.append(step)
    replay.extend(ow.to_arrow(ow.stack([step] * 2)))
    assert_same(held(replay), ow.stack([step] * 3))


def test_a_buffer_comes_back_from_its_table(tmp_path):
    options = {"steps": 4, "optional": "info", "compress": True}
    old, new = ow.ReplayBuffer(**options), ow.ReplayBuffer(**options)
    for t in range(6):
        image = np.full((40, 40), t, "u1")
        info = {"episode": {"r": np.float32(t)}} if t % 2 else {}
        step = {"obs": [image, np.int8(t)], "next": None if t == 4 else image, "info": info}
        old.append(step | {"run": uuid.UUID(int=t), "task": "x" * t, "extras": {}})
    pq.write_table(ow.to_arrow(old), path := tmp_path / "replay.parquet")
    new.extend(pq.read_table(path))
    assert_same(list(new), list(old))


def test_a_draw_is_its_steps_with_further_columns():
    replay = ow.ReplayBuffer(steps=20, order=ORDER)
    replay.extend(steps(12))
    drawn = replay.draw(4)
    further = {"draw_id": drawn.ids, "draw_weight": drawn.weights}
    assert_same(ow.from_arrow(ow.to_arrow(drawn)), drawn.value | further)
    drawn = replay.draw(4, length=3, pad=True, n_step=ow.NStep(2, 0.5, last="done"))
    found = ow.from_arrow(ow.to_arrow(drawn))
    assert_same((found["draw_mask"], found["draw_discount"]), (drawn.mask, drawn.discounts))
