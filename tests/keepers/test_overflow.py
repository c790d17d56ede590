"""Messages that overflow on both sides of a link, because views pin both nodes' stores."""

import numpy as np
import ray
from arenas import assert_adds_up, identify, in_keeper, message
from support import MiB

import obswire as ow
from keepers.clusters import MARKS

pytestmark = MARKS

SIZE = 14 * MiB
kept = []


def pin_the_store():
    with ow.Channel() as channel:
        channel.send(np.ones(7 * MiB, np.uint8), timeout=60)
        kept.append(channel.receive().value[:1])


def let_go():
    kept.clear()


def use_all(channel, latest, service):
    channel.send(message(1, 0, SIZE), timeout=60)
    with latest.receive(timeout=60) as batch:
        version = identify(batch.value), batch.zero_copy
    return version, identify(service.call(message(1, 2, SIZE), timeout=120))


def test_messages_versions_and_calls_cross_between_stores_that_views_pin(far):
    try:
        pin_the_store()
        ray.get(far(pin_the_store))
        with ow.Channel() as channel, ow.Latest() as latest, ow.Service() as service:
            latest.publish(message(0, 1, SIZE))
            assert in_keeper(latest, lambda owner: len(owner._attachments.bodies)) == 1
            using = far(use_all, channel, latest, service)
            with channel.receive(timeout=60) as batch:
                assert (identify(batch.value), batch.zero_copy) == ((1, 0), False)
            for requests in service.requests(1):
                requests.reply(requests.value)
                break
            assert ray.get(using) == (((0, 1), False), (1, 2))
            assert_adds_up(channel.stats())
    finally:
        let_go()
        ray.get(far(let_go))
