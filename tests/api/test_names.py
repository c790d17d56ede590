"""Finding a channel by its name, and how long handles keep it."""

import copy
import dataclasses
import gc
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from arenas import keeper_actor, keeper_of
from support import eventually, run_program

import obswire as ow
from obswire._keepers.pool import live_channels
from obswire._memory.admission import measure_node


def is_live(channel_id):
    return any(title.startswith(channel_id) for title in live_channels())


def test_a_task_finds_a_channel_and_a_latest_by_name(cluster):
    @ray.remote
    def act():
        with ow.Channel.named("rollouts") as channel:  # only the creator's `with` destroys
            channel.send(ow.Latest.named("weights").get())

    with ow.Channel(name="rollouts") as channel, ow.Latest(name="weights") as latest:
        latest.publish("w")
        ray.get(act.remote())
        assert channel.receive(timeout=0).value == (1, "w")
        assert "'rollouts'" in repr(channel)
        with pytest.raises(ValueError, match=r"Latest\.named\('weights'\)"):
            ow.Channel.named("weights")
        with pytest.raises(ValueError, match="is taken"):
            ow.Latest(name="rollouts")
    with pytest.raises(ValueError, match="Nothing is named 'rollouts'"):
        ow.Channel.named("rollouts")
    ow.Channel(name="rollouts").destroy()


def test_a_name_is_free_again_once_the_last_handle_has_gone(cluster):
    def trial(number):
        channel = ow.Channel(name="each trial's")
        channel.send(number)
        return channel.receive().copy()

    assert [trial(number) for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(("name", "error"), [("", ValueError), (1, TypeError)])
def test_a_bad_name_is_refused(cluster, name, error):
    for use in (lambda: ow.Channel(name=name), lambda: ow.Channel.named(name)):
        with pytest.raises(error, match="name="):
            use()


@pytest.mark.skipif(sys.platform != "linux", reason="attaches a second driver to the shared Ray")
def test_another_driver_finds_it_in_its_own_namespace_only(cluster):
    context = ray.get_runtime_context()
    with ow.Channel(name="shared") as channel:
        run_program(
            """
            import sys, pytest, ray
            import obswire as ow
            with ray.init(sys.argv[1], namespace=sys.argv[2]):
                ow.Channel.named("shared").send("from another driver")
            with ray.init(sys.argv[1], namespace="other"), pytest.raises(ValueError, match="other"):
                ow.Channel.named("shared")
            """,
            context.gcs_address,
            context.namespace,
        )
        assert channel.receive(timeout=0).value == "from another driver"


def test_one_of_many_takes_the_name_of_a_channel_whose_keeper_was_killed(cluster):
    def claim(_):
        try:
            return ow.Channel(name="contested")
        except ValueError:
            return None

    first = ow.Channel(name="contested")
    keeper_of(first).kill()
    with pytest.raises(ow.Broken):
        first.receive(timeout=60)
    with ThreadPoolExecutor(6) as threads:
        (winner,) = filter(None, threads.map(claim, range(6)))
    with winner:
        ow.Channel.named("contested").send(1)
        assert winner.receive(timeout=0).value == 1


@pytest.mark.parametrize("way", ["named", "copied", "in an object", "in a message", "in an actor"])
def test_any_handle_keeps_a_channel_and_the_last_one_ends_it(channel, way):
    @ray.remote(num_cpus=0)
    class Holder:
        def hold(self, *handle):
            self.handles = handle or self.handles
            return self.handles[0]

    created = ow.Channel(name=way)
    created.send("kept")
    channel_id = created._settings.id
    if way == "named":
        kept, fetch = ow.Channel.named(way), lambda handle: handle
    elif way == "copied":
        kept, fetch = copy.deepcopy(created), lambda handle: handle
    elif way == "in an object":
        kept, fetch = ray.put(created), ray.get
    elif way == "in a message":
        kept, fetch = channel.send(created), lambda _: channel.receive().value
    else:
        kept, fetch = Holder.remote(), lambda actor: ray.get(actor.hold.remote())
        ray.get(kept.hold.remote(created))
    del created
    gc.collect()
    time.sleep(0.7)  # several of the keeper's rounds
    assert fetch(kept).receive(timeout=0).value == "kept"
    del kept
    gc.collect()
    eventually(lambda: not is_live(channel_id), within=30)


def test_a_plain_pickle_keeps_it_until_it_is_destroyed(cluster):
    stored = pickle.dumps(ow.Channel())
    gc.collect()
    time.sleep(0.7)
    ray.get(ray.remote(lambda stored: pickle.loads(stored).send(1)).remote(stored))
    channel = pickle.loads(stored)
    assert channel.receive(timeout=0).value == 1
    channel.destroy()


def test_an_open_that_is_delivered_twice_at_once_makes_one_channel(channel):
    settings = dataclasses.replace(channel._settings, id="channel-twice", name="twice")
    namespace = ray.get_runtime_context().namespace
    opens = [keeper_actor(channel).open_owner.remote(settings, namespace) for _ in range(2)]
    handles = ray.get(opens)
    assert None not in handles
    assert [arena.name for arena in measure_node().arenas].count("channel-twice") == 1
    ow.Channel.named("twice").destroy()
    del handles
