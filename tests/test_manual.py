"""Every Python block of the manual runs as it is printed, and its links lead somewhere.

Most blocks are parts of a program. The test of such a block supplies the names that it leaves to
the reader, and checks what the text around it says.
"""

import contextlib
import copy
import re
import threading
import typing
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import ray
from support import run_program

import obswire as ow
import obswire.queue

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCKS = [
    (page.stem, source)
    for page, text in PAGES.items()
    for source in re.findall(r"```python\n(.*?)```", text, re.S)
]
TESTED = set()


def with_block(page, words):
    """Give a test, as `block`, the one block of this page that has these words."""
    (found,) = [block for block in BLOCKS if block[0] == page and words in block[1]]
    TESTED.add(found)
    return pytest.mark.parametrize("block", [found[1]], ids=[page])


def run(block, **names):
    """Run a block as part of a script that has these names, and return all of its names."""
    names |= {"__name__": "__main__", "np": np, "ow": ow, "ray": ray}
    exec(block, names)
    return names


def fill(channel, values):
    for value in values:
        channel.send(value)
    channel.close()


def test_each_block_has_a_test():
    assert [block for block in BLOCKS if block not in TESTED] == []


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        ((page.parent / path).resolve() if path else page, anchor)
        for page, text in PAGES.items()
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    ]
    assert links and [path for path, _ in links if not path.exists()] == []
    assert [
        (path, anchor) for path, anchor in links if anchor and anchor not in anchors(path)
    ] == []


# ---- Whole programs ----


@pytest.mark.own_ray
@with_block("README", "import")
def test_the_first_example(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert run_program(block).splitlines()[-1] == "(32, 210, 160, 3)"


@pytest.mark.own_ray
@with_block("windows-and-sizing", "safe_store_size")
def test_starting_ray_with_safe_sizes(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    run_program(f"{block}assert channel.capacity > 2**20")


@with_block("service", "import gymnasium")
def test_central_inference(block, cluster):
    pytest.importorskip("gymnasium")
    assert run(block)["requests"].value.shape[1:] == (4,)


@with_block("rllib", "accelerate")
def test_accelerating_sac(block, cluster):
    pytest.importorskip("torch")
    pytest.importorskip("ray.rllib")
    assert run(block)["result"]["num_env_steps_sampled_lifetime"] > 0


# ---- Channels ----


@with_block("interface", "import obswire")
def test_the_import(block):
    exec(block, names := {})
    assert names["ow"] is ow


@with_block("interface", "channel.stacked")
def test_stacked(block, channel):
    fill(channel, [{"t": t} for t in range(300)])
    assert len(run(block, channel=channel, replay=ow.ReplayBuffer(steps=999))["replay"]) == 300


@with_block("interface", "ow.wait")
def test_waiting_for_several(block, channel):
    with ow.Channel() as idle:
        channel.send("score")
        run(block, rollouts=idle, evaluations=channel, learn=(learned := []).append)
    assert learned == ["score"]


@with_block("interface", "channel.reserve")
def test_reserving(block, channel):
    run(block, channel=channel, example=np.zeros(3), reward=2, render=lambda out: out.fill(7))
    np.testing.assert_equal(channel.receive().value, {"obs": [7, 7, 7], "reward": 2.0})


@with_block("interface", "ow.Latest")
def test_latest(block, cluster):
    torch = pytest.importorskip("torch")
    names = run(block, model=torch.nn.Linear(2, 2), version=0)
    names["weights"].destroy()
    assert names["version"] == 1 and list(names["state"]) == ["weight", "bias"]


@with_block("values", "class Transition")
def test_a_class_of_ones_own(block, channel):
    assert run(block, channel=channel, typing=typing)["batch"]["reward"] == 1.0


@with_block("releasing-and-memory", "batch.release()")
def test_each_way_to_release(block, cluster):
    for part in block.split("\n\n"):
        with ow.Channel() as channel:
            fill(channel, [np.ones(2)])
            names = run(part, channel=channel, learn=lambda value: value.sum())
            with pytest.raises(ow.Released):
                names["batch"].copy()
            assert (channel.stats().received, channel.stats().held) == (1, 0)


@with_block("clusters", "near=")
def test_a_channel_near_its_learner(block, cluster):
    class Learner:
        def learn(self, channel):
            return channel.receive().zero_copy

    names = run(block, Learner=ray.remote(Learner))
    with names["channel"] as channel:
        channel.send(1)
        assert ray.get(names["learner"].learn.remote(channel))


@with_block("service", "policy.submit")
def test_submitting(block, cluster):
    class Env(list):
        def reset(self):
            return 0, {}

    def step(env, action):
        env.append(action)
        return action

    def serve():
        for requests in policy.requests(8):
            requests.reply(requests.value + 1)

    with ow.Service() as policy:
        (server := threading.Thread(target=serve)).start()
        names = run(block, policy=policy, envs=[Env(), Env()], step=step, steps=3)
        policy.close()
        server.join()
    assert names["envs"] == [[1, 2, 3]] * 2


# ---- Porting ----


class Sampler:
    def sample(self):
        return {"obs": np.ones(3)}


@with_block("porting", "ray.wait")
def test_before_porting(block, cluster):
    actors = [ray.remote(Sampler).remote()]
    assert len(run(block, actors=actors, copy=copy, replay=[], steps=5)["replay"]) == 5


@with_block("porting", "class Actor")
def test_after_porting(block, cluster):
    assert len(run(block, replay=[])["replay"]) == 2000


@with_block("porting", "obswire.queue")
def test_the_queue(block):
    assert run(block)["Queue"] is obswire.queue.Queue


# ---- Training ----


@with_block("replay", "update_priorities")
def test_prioritized_replay(block, channel):
    def step(t):
        frames = [np.full((84, 84), t + age, np.uint8) for age in range(5)]
        stacks = {"obs": np.stack(frames[:4]), "next_obs": np.stack(frames[1:])}
        return stacks | {"reward": 1.0, "terminated": False, "episode": 0, "t": t}

    fill(channel, map(step, range(100)))
    names = run(block, channel=channel, learn=lambda value, weights, discounts: value["reward"])
    assert len(names["replay"]) == 100 and names["drawn"].value["obs"].shape == (32, 4, 84, 84)


@with_block("training-batches", "ow.concat")
def test_stack_and_concat(block, channel):
    fill(channel, [np.full(5, t) for t in range(32 + 4 + 8 + 32)])
    names = run(block, channel=channel, islice=islice, buffers=np.zeros((32, 5), int))
    assert names["batch"].shape == (5, 8) and list(names["buffers"][:, 0]) == list(range(44, 76))


@with_block("training-batches", "suppress")
def test_stacking_to_the_end(block, channel):
    fill(channel, range(40))
    run(block, channel=channel, contextlib=contextlib, islice=islice, learn=(got := []).append)
    assert list(map(len, got)) == [32, 8]


@with_block("training-batches", "ow.Sequences")
def test_recurrent_batches(block, channel):
    torch = pytest.importorskip("torch")
    actor, learner = block.split("\n\n")
    state = np.zeros((4, 512), np.float32)
    run(actor, channel=channel, obs=np.ones((32, 3), np.float32), h=state, c=state + 1)
    channel.close()
    names = run(learner, channel=channel, lstm=torch.nn.LSTM(3, 512, batch_first=True))
    assert names["output"].shape == (4, 8, 512)


@with_block("training-batches", "duckdb")
def test_other_libraries_read_a_batch(block, channel):
    libraries = {name: pytest.importorskip(name) for name in ("duckdb", "polars")}
    channel.send({"reward": np.array([1.0, 2.0, 9.0]), "done": np.array([False, False, True])})
    names = run(block, batch=channel.receive(), **libraries)
    assert names["frame"].shape == (3, 2) and names["rows"] == [(1.5,)]


@with_block("wire-format", "open_stream")
def test_arrow_reads_a_message(block, channel):
    channel.send({"reward": 0.5})
    names = run(block, batch=channel.receive(), pyarrow=pyarrow)
    assert names["table"].to_pydict() == {"reward": [0.5]}
