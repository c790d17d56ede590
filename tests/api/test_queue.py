"""One suite for Ray's queue and for its stand-in, and then the documented differences."""

import asyncio
import inspect
import pickle

import numpy as np
import pytest
import ray
import ray.util.queue
from ray.util.queue import Empty, Full

import obswire as ow
import obswire.queue

MAXSIZE = 4


@pytest.fixture(params=[ray.util.queue, obswire.queue], ids=["ray", "obswire"])
def make(request, cluster):
    made = []

    def make(*args, **kwargs):
        made.append(request.param.Queue(*args, **kwargs))
        return made[-1]

    yield make
    for queue in made:
        queue.shutdown(force=True)


def test_one_process(make):
    queue = make(MAXSIZE, actor_options={"num_cpus": 0})
    assert (queue.maxsize, len(queue), queue.empty(), queue.full()) == (MAXSIZE, 0, True, False)
    for take in (queue.get_nowait, lambda: queue.get(False), lambda: queue.get(timeout=0.01)):
        with pytest.raises(Empty):
            take()

    items = [None, "two", {"three": (3.0,)}, range(4)]
    for item in items:
        queue.put(item)
    assert (queue.size(), queue.qsize(), queue.empty(), queue.full()) == (4, 4, False, True)
    for add in (
        queue.put_nowait,
        lambda x: queue.put(x, False),
        lambda x: queue.put(x, True, 0.01),
    ):
        with pytest.raises(Full):
            add(5)
    assert [queue.get() for _ in items] == items

    queue.put(ray.put("the value"))
    queue.put([ray.put("the ref")])
    assert queue.get() == "the value"
    assert ray.get(queue.get()) == ["the ref"]
    with pytest.raises(ValueError, match="timeout"):
        queue.put(1, timeout=-1)
    with pytest.raises(ValueError, match="timeout"):
        queue.get(timeout=-1)


def test_batches_are_all_or_nothing(make):
    queue = make(MAXSIZE)
    queue.put_nowait_batch([1, 2, 3])
    with pytest.raises(Full):
        queue.put_nowait_batch([4, 5])
    with pytest.raises(Empty):
        queue.get_nowait_batch(4)
    assert queue.get_nowait_batch(0) == []
    assert queue.get_nowait_batch(2) == [1, 2]
    queue.put_nowait_batch((4, 5, 6))
    assert queue.get_nowait_batch(4) == [3, 4, 5, 6]

    with pytest.raises(TypeError):
        queue.put_nowait_batch(1)
    with pytest.raises(TypeError):
        queue.get_nowait_batch(1.0)
    with pytest.raises(ValueError, match="num_items"):
        queue.get_nowait_batch(-1)


def test_async(make):
    async def use(queue):
        with pytest.raises(Empty):
            await queue.get_async(block=False)
        with pytest.raises(Empty):
            await queue.get_async(timeout=0.01)
        await queue.put_async(1)
        with pytest.raises(Full):
            await queue.put_async(2, block=False)
        with pytest.raises(Full):
            await queue.put_async(2, timeout=0.01)
        waiting = asyncio.ensure_future(queue.put_async(2))
        assert [await queue.get_async(), await queue.get_async()] == [1, 2]
        await waiting

    asyncio.run(use(make(1)))


def test_tasks_share_it_until_it_is_shut_down(make):
    @ray.remote
    def echo(queue, count):
        for number in range(count):
            queue.put(np.full(100, number))
        return count

    @ray.remote
    def wait_for_ever(queue):
        queue.get()

    queue = make(MAXSIZE)
    done = echo.remote(queue, 50)
    assert [queue.get(timeout=60)[0] for _ in range(50)] == list(range(50))
    assert ray.get(done) == 50

    waiting = wait_for_ever.remote(queue)
    queue.shutdown(force=True)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(waiting, timeout=60)


def test_it_has_every_method_with_the_same_arguments():
    def arguments(method):
        parameters = inspect.signature(method).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    methods = inspect.getmembers(ray.util.queue.Queue, inspect.isfunction)
    assert len(methods) >= 15
    for name, method in methods:
        assert arguments(getattr(obswire.queue.Queue, name)) == arguments(method), name


@pytest.mark.filterwarnings("error::obswire.RetentionWarning")
def test_busy_consumers_are_not_warned_of_views_that_they_never_see(cluster):
    queue = obswire.queue.Queue(capacity="1MiB")
    being_copied_out = []
    for number in range(5):
        queue.put(np.full(300_000, number, "u1"))
        being_copied_out.append(queue._items.receive())
    assert not being_copied_out[-1].zero_copy
    queue.shutdown()


def test_the_differences(cluster):
    queue = obswire.queue.Queue(capacity="1MiB")
    with pytest.raises(Full, match=r"1\.0 MiB.*capacity"):
        for number in range(100):
            queue.put(np.full(100_000, number, "u1"))
    kept = queue.get_nowait_batch(len(queue))
    assert [item[0] for item in kept] == list(range(number))
    assert all(item.flags.writeable for item in kept)
    with pytest.raises(ow.TooLarge):
        queue.put(np.zeros(2**20))

    queue.shutdown()
    with pytest.raises(ray.exceptions.RayActorError):
        pickle.loads(pickle.dumps(queue)).size()
    with pytest.raises(ValueError, match="lifetime"):
        obswire.queue.Queue(actor_options={"lifetime": "detached"})
