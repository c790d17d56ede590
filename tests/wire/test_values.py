"""What RL programs send, through a real channel."""

import collections
import dataclasses
import enum
import gc
import importlib.util
import threading

import numpy as np
import pyarrow as pa
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import (
    COMPILED,
    PICKLED,
    RECORDS,
    Colour,
    Holder,
    Keys,
    Phase,
    Point,
    Transition,
    arrays_in,
    assert_same,
)
from support import eventually

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._wire import native as wire

IN_MAIN = {"__module__": "__main__"}


def lies_in(batch, address):
    start = np.frombuffer(batch.buffer, "u1").ctypes.data
    return batch.zero_copy and start <= address < start + batch.nbytes


def through(channel, value):
    channel.send(value)
    batch = channel.receive(timeout=10)
    pa.ipc.open_stream(batch.buffer).read_all().validate(full=True)
    return batch


def test_values_cross_processes_exactly_and_as_views(channel):
    @ray.remote
    def send_all():
        from samples import COMPILED, PICKLED  # pickled with this task, a longlong would change

        for value in (COMPILED | PICKLED).values():
            channel.send(value)

    channel.close_after(send_all.remote())
    for batch, sent in zip(channel, (COMPILED | PICKLED).values(), strict=True):
        assert_same(batch.value, sent)
        assert all(lies_in(batch, a.ctypes.data) for a in arrays_in(batch.value) if a.size)
        assert_same(batch.copy(), sent)
        assert all(a.flags.writeable for a in arrays_in(batch.copy()))
        assert not any(lies_in(batch, a.ctypes.data) for a in arrays_in(batch.copy()))
    assert channel.stats().pickled == len(PICKLED)


def any_values():
    """Nested values of every kind. Some of their classes are local, and so travel whole."""
    local_pair = collections.namedtuple("Pair", "first second")
    local_record = dataclasses.make_dataclass("Record", ["first", "second"], namespace=IN_MAIN)
    members = [*Colour, *Phase, Keys(0), Keys(3), *enum.StrEnum("Side", "LEFT RIGHT")]
    hashables = st.one_of(
        st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
        st.sampled_from(members),
    )
    dtypes = st.sampled_from(["?", "u1", "i4", "f2", "f8", "c8", "M8[s]", "U2", "u1,f4"])
    shapes = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
    arrays = npst.arrays(dtypes.map(np.dtype), shapes)
    atoms = [hashables, st.floats(), arrays, arrays.map(np.transpose), st.builds(range, st.just(3))]
    atoms += [st.sets(hashables, max_size=3), st.frozensets(st.integers(), min_size=7, max_size=9)]
    if importlib.util.find_spec("torch"):
        import torch

        atoms.append(npst.arrays(st.sampled_from(["?", "i8", "f4"]), shapes).map(torch.tensor))
    classes = [Point, Transition, local_pair, local_record, *RECORDS]
    classes += [
        lambda a, b: Holder(a=a, b=b),
        lambda a, b: (a, Holder(a=a), b),
        lambda a, _: [a, a],
    ]

    def containers(inner):
        dicts = st.dictionaries(hashables, inner, max_size=3)
        return st.one_of(
            st.builds(lambda make, *parts: make(*parts), st.sampled_from(classes), inner, inner),
            st.lists(inner, max_size=3),
            dicts | dicts.map(collections.OrderedDict),
        )

    return st.recursive(st.one_of(atoms), containers, max_leaves=6)


def test_send_gives_back_what_ray_put_does(channel):
    @settings(max_examples=200)
    @given(any_values())
    def check(value):
        assert_same(through(channel, value).value, ray.get(ray.put(value)))

    check()


def test_a_serializer_that_is_registered_with_ray_keeps_its_meaning(channel):
    assert through(channel, Point(1, 2)).value == Point(1, 2)
    ray.util.register_serializer(Point, serializer=sum, deserializer=str)
    try:
        assert through(channel, [Point(1, 2)]).value == ray.get(ray.put([Point(1, 2)])) == ["3"]
    finally:
        ray.util.deregister_serializer(Point)


@pytest.mark.parametrize("slots", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_scripts_classes_from_several_senders_are_compiled_and_stack(channel, slots):
    fields = ["obs", "reward"]
    pair = collections.namedtuple("Pair", fields, module="__main__")
    record = dataclasses.make_dataclass("Step", fields, namespace=IN_MAIN, frozen=True, slots=slots)
    phase = enum.Enum("Phase", "ONLY", module="__main__")

    def step(obs, reward):
        return record({phase.ONLY: pair(obs, reward)}, reward)

    @ray.remote(max_calls=1)
    def send(number):
        channel.send(step(np.full(2, number), 0.5))

    for number in range(2):
        ray.get(send.remote(number))
    stacker, sent = (
        wire.MessageStacker(2),
        [bytes(channel.receive(timeout=10).buffer) for _ in "12"],
    )
    for data in sent:
        message = private_buffer(len(data))
        message.fill(data)
        assert stacker.add_buffer(message)
    assert_same(stacker.result(), step(np.array([[0, 0], [1, 1]]), np.full(2, 0.5)))
    for again, first in zip(stacker.messages(), sent, strict=True):
        again, first = ow.Batch.from_buffer(again), ow.Batch.from_buffer(first)
        assert_same(again.value, first.value)
        assert again.sender == first.sender
    assert channel.stats().pickled == 0


def test_an_unpicklable_value_leaves_the_channel_unharmed(channel):
    with pytest.raises(TypeError, match=r"value\['lock'\]"):
        channel.send({"obs": np.ones(3), "lock": threading.Lock()})
    assert through(channel, lambda x: x + 1).value(1) == 2
    assert channel.stats().sent == 1


def test_gymnasium_samples_and_infos(channel):
    gym = pytest.importorskip("gymnasium")
    spaces = gym.spaces
    box = spaces.Box(-1, 1, (2, 3))
    for space in (
        spaces.Dict(z=box, a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(4)])),
        spaces.Text(12),
        spaces.Sequence(box),
        spaces.Sequence(box, stack=True),
        spaces.OneOf([box, spaces.MultiDiscrete([2, 3])]),
        spaces.Graph(box, spaces.Discrete(4)),
    ):
        space.seed(0)
        for _ in range(5):
            got = through(channel, sample := space.sample()).value
            assert_same(got, sample)
            assert got in space

    mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync", vector_kwargs=mode)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    mixed = 0
    for _ in range(60):
        result = envs.step(envs.action_space.sample())
        assert_same(through(channel, result).value, result)
        mixed += "final_obs" in result[-1] and not result[-1]["_final_obs"].all()
    assert mixed


def test_rllib_batches_and_episodes(channel):
    pytest.importorskip("gymnasium")
    pytest.importorskip("ray.rllib")
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

    obs = np.random.default_rng(0).random((9, 32, 32))

    single = SampleBatch({"obs": obs, "rewards": np.arange(9.0)}, _is_training=True)
    batch = through(channel, single)
    assert (type(batch.value), batch.value.count, batch.value.is_training) == (SampleBatch, 9, True)
    assert vars(batch.value).keys() == vars(single).keys()
    assert_same(batch["obs"], obs)
    assert lies_in(batch, batch["obs"].ctypes.data)

    batch = through(channel, MultiAgentBatch({"policy": single}, env_steps=9))
    assert (type(batch.value), batch.value.env_steps()) == (MultiAgentBatch, 9)
    assert lies_in(batch, batch.value.policy_batches["policy"]["obs"].ctypes.data)

    episode = SingleAgentEpisode(
        observations=list(obs), actions=[1] * 8, rewards=[0.5] * 8, len_lookback_buffer=0
    )
    batch = through(channel, episode.to_numpy())
    assert type(batch.value) is SingleAgentEpisode
    assert (batch.value.id_, len(batch.value), batch.value.get_return()) == (episode.id_, 8, 4.0)
    assert_same(batch.value.get_observations(), obs)
    assert lies_in(batch, batch.value.observations.data.ctypes.data)

    both = MultiAgentEpisode(
        observations=[{"a": each, "b": each} for each in obs],
        actions=[{"a": 0, "b": 1}] * 8,
        rewards=[{"a": 1.0, "b": 0.0}] * 8,
        len_lookback_buffer=0,
    )
    batch = through(channel, both.to_numpy())
    assert type(batch.value) is MultiAgentEpisode
    assert (batch.value.agent_ids, batch.value.get_return()) == ({"a", "b"}, 8.0)
    assert lies_in(batch, batch.value.agent_episodes["b"].observations.data.ctypes.data)


@pytest.mark.filterwarnings("error")
def test_torch_tensors_are_views(channel):
    torch = pytest.importorskip("torch")
    grid = torch.arange(12.0).reshape(3, 4)
    sent = [
        grid,
        grid.T,
        grid.bfloat16().T,
        grid > 3,
        grid[1, 1],
        torch.complex(grid, grid).conj(),
        grid.clone().requires_grad_(),
        torch.nn.Parameter(grid),
    ]
    batch = through(channel, sent)
    for got, tensor in zip(batch.value, sent, strict=True):
        assert (type(got), got.dtype) == (type(tensor), tensor.dtype)
        assert got.requires_grad == tensor.requires_grad
        assert torch.equal(got, tensor) and lies_in(batch, got.data_ptr())
    assert not lies_in(batch, batch.copy()[0].data_ptr())

    odd = through(channel, [grid[:0], grid.to_sparse()]).value
    assert odd[0].shape == (0, 4) and torch.equal(odd[1].to_dense(), grid)


def test_arrow_tables_arrive_without_a_copy(channel):
    table = pa.table({"n": np.arange(100_000), "tag": pa.array(["a", None] * 50_000)})
    table = table.append_column("kind", table["tag"].dictionary_encode())
    for sent in (table, table.to_batches()[0], table.slice(10, 5), table.slice(0, 0)):
        batch = through(channel, {"table": sent})
        assert type(batch["table"]) is type(sent) and batch["table"].equals(sent)
        assert batch.nbytes < sent.nbytes + 5000
    batch = through(channel, table)
    assert lies_in(batch, batch.to_arrow()["n"].chunk(0).buffers()[1].address)


def test_object_refs_and_actor_handles_work_and_are_then_freed(channel):
    @ray.remote(num_cpus=0)
    class Counter:
        def pid(self):
            import os

            return os.getpid()

    psutil = pytest.importorskip("psutil")
    actor = Counter.remote()
    process = psutil.Process(ray.get(actor.pid.remote()))
    big = ray.put(np.ones(40 * 2**20, "u1"))
    channel.send({"ref": big, "actor": actor})
    del big, actor
    gc.collect()

    def store_free():
        return ray.available_resources().get("object_store_memory", 0)

    with channel.receive() as batch:
        assert ray.get(batch["ref"]).sum() == 40 * 2**20
        assert ray.get(batch["actor"].pid.remote()) == process.pid
        with pytest.raises(ValueError, match="refers to a Ray object"):
            ow.Batch.from_buffer(batch.buffer).copy()
        eventually(lambda: store_free() < 60 * 2**20)
    eventually(lambda: store_free() > 80 * 2**20, within=30)
    process.wait(30)
