import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import obswire as ow
from obswire._wire import native as wire

FEATURES, HIDDEN = 6, 512


def parts(seq_lens, *, steps=None, states=None):
    """The arguments of a `Sequences`, with other numbers of rows if those are given."""
    rng = np.random.default_rng(0)
    obs = rng.random((steps or sum(seq_lens), FEATURES), np.float32)
    h, c = rng.random((2, states or len(seq_lens), HIDDEN), np.float32)
    return {"steps": {"obs": obs}, "state": {"h": h, "c": c}, "seq_lens": seq_lens}


def sequences(seq_lens):
    return ow.Sequences(**parts(seq_lens))


def test_arrays_are_kept_and_a_list_of_lengths_becomes_an_array():
    arguments = parts([3, 5])
    made = ow.Sequences(**arguments)
    assert made.steps["obs"] is arguments["steps"]["obs"]
    assert_array_equal(made.seq_lens, np.array([3, 5], np.int64), strict=True)
    assert repr(made) == "<Sequences of 8 steps, seq_lens=[3 5]>"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (parts([8] * 4, states=32), r"state\['h'\] has 32 rows, but seq_lens has 4 entries"),
        (parts([8, 8, 8, 7], steps=32), r"steps\['obs'\] has 32 rows, but seq_lens sums to 31"),
        (parts([2]) | {"steps": {"reward": 1.0}}, r"steps\['reward'\] is a float"),
        (parts([2]) | {"state": (np.array(1),)}, r"state\[0\] is an array of shape \(\)"),
        (parts([1, 1]) | {"state": [np.ones(9)] * 2}, r"state\[0\] has 9 rows"),
        (parts([3, -1]), r"seq_lens\[1\] is -1"),
        (parts([2]) | {"seq_lens": [2.0]}, "dtype float64"),
        (parts([2]) | {"seq_lens": [[2]]}, r"shape \(1, 1\)"),
        (parts([2]) | {"seq_lens": 2}, r"shape \(\)"),
        (parts([2]) | {"seq_lens": None}, "dtype object"),
    ],
)
def test_a_mismatch_is_refused_where_it_is_built(arguments, message):
    with pytest.raises(ow.ShapeError, match=message):
        ow.Sequences(**arguments)


def test_it_pickles_under_its_public_name_with_arrays_out_of_band():
    original, buffers = sequences([3, 5]), []
    data = pickle.dumps(original, 5, buffer_callback=buffers.append)
    assert b"obswire" in data and b"_sequences" not in data
    assert np.shares_memory(pickle.loads(data, buffers=buffers).state["c"], original.state["c"])


def test_padding_is_batch_major_with_zeros_and_a_mask():
    steps = {"action": np.arange(1, 7, dtype=np.uint8), "none": None, "obs": np.ones((6, 2))}
    padded, mask = ow.Sequences(steps, None, [2, 3, 1]).padded()
    assert_array_equal(padded["action"], np.uint8([[1, 2, 0], [3, 4, 5], [6, 0, 0]]), strict=True)
    assert_array_equal(mask, padded["action"] > 0, strict=True)
    assert padded["obs"].shape == (3, 3, 2)
    assert padded["none"] is None


def test_padding_copies_even_when_all_lengths_are_equal():
    original = sequences([2, 2])
    assert not np.shares_memory(original.padded()[0]["obs"], original.steps["obs"])


def test_padding_tensors_gives_tensors():
    torch = pytest.importorskip("torch")
    steps = torch.tensor([1, 2, 3], dtype=torch.bfloat16)
    padded, mask = ow.Sequences(steps, None, torch.tensor([1, 2])).padded()
    assert (padded.dtype, padded.tolist()) == (torch.bfloat16, [[1, 0], [2, 3]])
    assert (mask.dtype, mask.tolist()) == (torch.bool, [[True, False], [True, True]])


def test_a_batch_of_no_sequences_pads_and_joins():
    empty = sequences([])
    padded, mask = empty.padded()
    assert (padded["obs"].shape, mask.shape) == ((0, 0, FEATURES), (0, 0))
    assert ow.concat([empty, sequences([2])]).seq_lens.tolist() == [2]


def test_concat_joins_steps_states_and_lengths():
    first, second = sequences([3, 5]), sequences([2])
    joined = ow.concat([first, second])
    assert type(joined) is ow.Sequences
    assert joined.seq_lens.tolist() == [3, 5, 2]
    assert_array_equal(joined.steps["obs"], np.vstack([first.steps["obs"], second.steps["obs"]]))
    assert_array_equal(joined.state["h"], np.vstack([first.state["h"], second.state["h"]]))
    assert [part.seq_lens.tolist() for part in joined.split(3)] == [[3], [5], [2]]


def test_concat_fills_a_larger_batch_again_and_again():
    out = sequences([4] * 5)
    for _ in range(2):
        joined = ow.concat([sequences([3, 5]), sequences([2])], out=out)
        assert joined.seq_lens.tolist() == [3, 5, 2]
        assert (len(joined.steps["obs"]), len(joined.state["h"])) == (10, 3)
        assert np.shares_memory(joined.steps["obs"], out.steps["obs"])


def test_concat_names_the_state_that_differs():
    narrow = ow.Sequences(**parts([2]) | {"state": {"h": np.ones((1, 8)), "c": np.ones((1, 8))}})
    with pytest.raises(ow.ShapeError, match=r"value\.state\['h'\].*\(1, 8\).*\(1, 512\)") as caught:
        ow.concat([sequences([3]), narrow])
    assert [item.seq_lens.tolist() for item in caught.value.consumed] == [[3], [2]]


def test_stack_points_to_concat():
    with pytest.raises(ow.ShapeError, match="use concat"):
        ow.stack([sequences([2]), sequences([2])])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.data())
def test_split_gives_views_of_whole_sequences_that_concat_restores(seq_lens, data):
    count = data.draw(st.integers(1, len(seq_lens)))
    owners = np.arange(len(seq_lens))
    whole = ow.Sequences(owners.repeat(seq_lens), owners, seq_lens)
    pieces = whole.split(count)
    assert len(pieces) == count
    for piece in pieces:
        assert_array_equal(piece.steps, piece.state.repeat(piece.seq_lens))
        assert np.shares_memory(piece.steps, whole.steps)
    np.testing.assert_equal(vars(ow.concat(pieces)), vars(whole))


def test_split_balances_steps_rather_than_sequences():
    pieces = sequences([8, 2, 2, 2, 2]).split(2)
    assert [piece.seq_lens.tolist() for piece in pieces] == [[8], [2, 2, 2, 2]]


@pytest.mark.parametrize("count", [-1, 0, 3])
def test_split_makes_no_empty_part(count):
    with pytest.raises(ow.ShapeError, match=f"2 sequences into {count} parts"):
        sequences([3, 5]).split(count)


def test_a_recurrent_batch_in_a_plain_dict_arrives_unchanged(channel):
    sent = parts([8] * 4)
    channel.send(sent)
    np.testing.assert_equal(channel.receive().value, sent)


def test_sequences_arrive_as_views(channel):
    sent = sequences([8] * 4)
    channel.send(sent)
    batch = channel.receive()
    assert type(batch.value) is ow.Sequences
    np.testing.assert_equal(vars(batch.value), vars(sent))
    message = np.frombuffer(batch.buffer, np.uint8)
    assert np.shares_memory(batch.value.steps["obs"], message)
    assert np.shares_memory(batch.value.state["h"], message)


def test_a_mismatch_made_after_building_is_refused_before_it_travels():
    changed = sequences([8] * 4)
    changed.state["h"] = np.zeros((32, HIDDEN))
    with pytest.raises(ow.ShapeError, match=r"state\['h'\] has 32 rows"):
        pickle.dumps(changed)


def test_an_lstm_gives_the_same_output_on_a_received_batch(channel):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(FEATURES, HIDDEN, batch_first=True).requires_grad_(False)
    sent = sequences([8, 3, 5, 1])
    expected = [
        lstm(torch.tensor(obs), (torch.tensor(h[None]), torch.tensor(c[None])))[0]
        for obs, h, c in zip(
            np.split(sent.steps["obs"], [8, 11, 16]), sent.state["h"], sent.state["c"], strict=True
        )
    ]
    channel.send(sent)

    with warnings.catch_warnings(action="error"), channel.receive() as batch:
        tensors = batch.to_torch()
        steps, mask = tensors.padded()
        state = (tensors.state["h"][None], tensors.state["c"][None])
        assert_array_equal(batch.value.padded()[0]["obs"], steps["obs"].numpy(), strict=True)
        output, _ = lstm(steps["obs"], state)

    torch.testing.assert_close(output[mask], torch.cat(expected))


@pytest.mark.parametrize(
    "entries",
    [
        [{}, {"lives": 3}, {}],
        [{}, {}, {}],
        [{"mask": np.ones(4)}] * 3,
        [np.arange(2), np.arange(1), np.arange(4)],
        ["a", "b", "c"],
    ],
)
def test_a_list_with_an_entry_per_step_is_a_column(entries):
    whole = ow.Sequences({"obs": np.ones(3), "infos": entries}, [np.ones((2, 4))] * 2, [2, 1])
    pieces = whole.split(2)
    np.testing.assert_equal([piece.steps["infos"] for piece in pieces], [entries[:2], entries[2:]])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(vars(ow.concat(pieces)), vars(whole))
        assert len(ow.concat([whole, whole]).state) == 2
    padded, mask = whole.padded()
    np.testing.assert_equal(list(padded["infos"][mask]), entries)
    assert padded["infos"][1, 1] is None


def test_a_list_of_numbers_is_padded_with_zeros():
    assert ow.Sequences([1, 0.5, 2], [], [2, 1]).padded()[0].tolist() == [[1, 0.5], [2, 0]]


@pytest.mark.parametrize("infos", [[{}] * 2, [{"lives": 3}] * 4])
def test_infos_are_counted(infos):
    with pytest.raises(ow.ShapeError, match=r"steps\['infos'\] is a list of length .* sums to 3"):
        ow.Sequences({"infos": infos}, None, [3])


@pytest.mark.parametrize("make", [list, np.array, iter])
def test_split_cuts_at_chosen_sequences(make):
    pieces = sequences([8, 2, 3, 4]).split(make([1, 3]))
    assert [piece.seq_lens.tolist() for piece in pieces] == [[8], [2, 3], [4]]


@pytest.mark.parametrize("cuts", [[0], [3], [2, 1], [1, 1], [-1]])
def test_a_chosen_cut_makes_no_empty_part(cuts):
    with pytest.raises(ow.ShapeError, match="rising indices from 1 to 2"):
        sequences([1, 2, 3]).split(cuts)


def test_sequences_need_no_pickle_and_are_checked_on_both_sides():
    sent = sequences([8, 3])
    assert not wire.pack({"rollout": sent}).pickled
    message = bytes(wire.encode(sent))
    damaged = message.replace(np.array([8, 3]).tobytes(), np.array([8, 4]).tobytes())
    with pytest.raises(ValueError, match="sums to 12"):
        _ = ow.Batch.from_buffer(damaged).value
    sent.state["h"] = np.zeros((11, HIDDEN))
    with pytest.raises(ow.ShapeError, match=r"state\['h'\] has 11 rows"):
        wire.pack(sent)


def test_a_slot_starts_with_the_lengths_of_its_model(channel):
    with channel.reserve(ow.Sequences(np.zeros(5), None, [2, 3])) as slot:
        slot["steps"] = np.arange(5.0)
    received = channel.receive().value
    assert (received.steps.tolist(), received.seq_lens.tolist()) == ([0, 1, 2, 3, 4], [2, 3])


def responses():
    steps = {"tokens": np.int32([1, 2, 3, 4, 5, 6]), "infos": [{"t": t} for t in range(6)]}
    state = {"prompt": ["a", "bb", "", "d"], "reward": [0.5, 0, 1, 2]}
    return ow.Sequences(steps, state, [2, 0, 3, 1])


@pytest.mark.parametrize(
    "index",
    [
        *(0, 1, -1, np.int8(2), slice(None), slice(1, 3), slice(3, 1), slice(None, None, -2)),
        *([], [3, 1, 3, -4], range(2), np.uint8([2]), [True, True, False, True], np.zeros(4, bool)),
    ],
    ids=repr,
)
def test_an_index_chooses_whole_sequences_with_their_state(index):
    whole, tokens = responses(), [[1, 2], [], [3, 4, 5], [6]]
    chosen = np.atleast_1d(np.arange(4)[index]).tolist()
    part = whole[index]
    assert type(part) is ow.Sequences and len(part) == len(chosen)
    assert [each.steps["tokens"].tolist() for each in part] == [tokens[i] for i in chosen]
    assert [info["t"] + 1 for info in part.steps["infos"]] == part.steps["tokens"].tolist()
    assert part.state["prompt"].tolist() == [["a", "bb", "", "d"][i] for i in chosen]
    assert part.steps["tokens"].dtype == np.int32


def test_an_int_and_a_slice_give_views_and_tensors_are_indexed_too():
    whole = responses()
    for index in 2, slice(1, 3):
        assert np.shares_memory(whole[index].steps["tokens"], whole.steps["tokens"])
    pytest.importorskip("torch")
    tensors = ow.to_torch(whole)
    part = tensors[tensors.state["reward"] > 0.7]
    assert (part.steps["tokens"].tolist(), part.seq_lens.tolist()) == ([3, 4, 5, 6], [3, 1])
    assert part.padded(-1, side="left")[0]["tokens"].tolist() == [[3, 4, 5], [-1, -1, 6]]


@pytest.mark.parametrize("index", ["steps", 1.0, True, None, (0, 1), [[0]], 4, -5, [4], [True]])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError if index in (4, -5, [4], [True]) else TypeError):
        responses()[index]


def test_empty_sequences_and_texts_travel_split_and_join():
    whole = responses()
    batch = ow.Batch.from_buffer(wire.encode(whole))
    assert batch["seq_lens"].tolist() == [2, 0, 3, 1]
    for found in batch.value, ow.concat(list(whole)), ow.concat(whole.split(3)):
        np.testing.assert_equal(vars(found), vars(whole))


def test_padding_takes_a_value_a_side_and_a_length():
    steps = {"tokens": np.int32([1, 2, 3]), "seen": np.ones(3, bool), "word": np.array([*"abc"])}
    whole = ow.Sequences(steps, None, [2, 0, 1])
    padded, mask = whole.padded({"tokens": -100}, side="left", length=3)
    expected = np.int32([[-100, 1, 2], [-100] * 3, [-100, -100, 3]])
    assert_array_equal(padded["tokens"], expected, strict=True)
    assert mask.tolist() == padded["seen"].tolist() == (expected > 0).tolist()
    assert whole.padded(1)[0]["word"].tolist() == [["a", "b"], ["", ""], ["c", ""]]
    for arguments, message in [
        ({"value": -100}, r"steps\['seen'\] has dtype bool, which cannot hold"),
        ({"value": 0.5}, r"steps\['tokens'\] has dtype int32, which cannot hold"),
        ({"value": {"token": 1}}, r"steps\['token'\], but no such key"),
        ({"length": 1}, "longest sequence's 2 steps"),
        ({"side": "top"}, "'left' or 'right'"),
    ]:
        with pytest.raises(ValueError, match=message):
            whole.padded(**arguments)
