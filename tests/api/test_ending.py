"""What each side is told when a channel ends, and that nothing leaves it half ended."""

import asyncio
import threading
import time

import pytest
import ray
from arenas import in_keeper, keeper_actor
from support import eventually

import obswire as ow
from obswire._keepers import keeper, names
from obswire._shm.background import Watcher


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (ow.Channel, ow.Channel.send),
        (ow.Latest, ow.Latest.publish),
        (ow.Service, ow.Service.submit),
    ],
)
@pytest.mark.parametrize("has_joined", [False, True])
def test_a_sender_gets_closed_if_a_close_came_before_the_end(cluster, kind, write, has_joined):
    with kind() as handle:
        if has_joined:
            write(handle, 0)
        handle.close()
    for _ in range(2):
        with pytest.raises(ow.Closed):
            write(handle, 1)


def test_so_does_one_in_another_process(cluster):
    @ray.remote(num_cpus=0)
    class Sender:
        def keep(self, channel):
            self.channel = channel

        def send(self):
            self.channel.send(0)

    sender = Sender.remote()
    with ow.Channel() as channel:
        ray.get([sender.keep.remote(channel), sender.send.remote()])
        channel.close()
    with pytest.raises(ow.Closed):
        ray.get(sender.send.remote())


@pytest.mark.parametrize(("received", "error"), [(0, ow.Broken), (1, ow.Closed)])
def test_a_receiver_gets_closed_only_if_nothing_was_discarded(cluster, received, error):
    with ow.Channel() as channel:
        channel.send(0)
        channel.close()
        for _ in range(received):
            channel.receive()
    with pytest.raises(error):
        channel.receive()


def test_a_reader_gets_closed_only_if_it_had_the_last_version(cluster):
    with ow.Latest() as latest:
        latest.publish("last")
        latest.close()
    for newer_than, error in enumerate([ow.Broken, ow.Closed]):
        with pytest.raises(error):
            latest.get(newer_than=newer_than)


def test_a_close_whose_task_is_cancelled_is_finished(channel):
    def delay_flags(owner):
        raise_flags = owner.raise_flags

        async def delayed(flags):
            owner.is_closing = True
            await asyncio.sleep(0.5)
            await raise_flags(flags)

        owner.raise_flags = delayed

    in_keeper(channel, delay_flags)
    closing = ray.remote(num_cpus=0)(lambda channel: channel.close()).remote(channel)
    eventually(lambda: in_keeper(channel, lambda owner: hasattr(owner, "is_closing")), 60)
    ray.cancel(closing)
    with pytest.raises(ow.Closed):
        channel.receive(timeout=30)


def test_an_error_in_a_keepers_task_ends_its_channel_with_the_cause(channel):
    channel.send(0)
    in_keeper(channel, lambda owner: setattr(owner, "stats", lambda: 1 / 0))
    channel.export_metrics("doomed")
    with pytest.raises(ow.Broken, match="ZeroDivisionError"):
        while True:
            channel.receive(timeout=30)


def test_a_keeper_goes_on_ending_channels_after_an_error(channel):
    def fail_once(_):
        def failing():
            keeper.refs_in_scope = usual
            raise OSError("just once")

        usual, keeper.refs_in_scope = keeper.refs_in_scope, failing

    in_keeper(channel, fail_once)
    dropped, actor = ow.Channel()._settings.id, keeper_actor(channel)
    eventually(lambda: not ray.get(actor.serves.remote(dropped)))


def test_a_watcher_goes_on_after_an_error_and_reports_it_once(caplog):
    class Item:
        rounds = 0

        def tend(self):
            self.rounds += 1
            if self.rounds < 3:
                raise OSError("not now")
            done.set()
            return False

    done = threading.Event()
    Watcher().watch(Item())
    assert done.wait(30) and caplog.text.count("OSError: not now") == 1


def test_a_slow_release_of_a_name_does_not_take_it_from_the_next_owner(channel):
    def release_slowly_once(_):
        def slowly(key):
            names.release = usual
            time.sleep(0.7)
            usual(key)

        usual, names.release = names.release, slowly

    in_keeper(channel, release_slowly_once)
    ow.Channel(name="contested")
    with ow.Channel(name="contested") as second:
        time.sleep(0.7)
        second.send("found")
        assert ow.Channel.named("contested").receive(timeout=0).value == "found"
