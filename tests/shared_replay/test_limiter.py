"""The limiter keeps its invariant, and never holds both sides."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obswire._shared_replay.limiter import LEASE, Limiter, Rate


def check_a_run(ratio, slack, min_steps, inserts, draw, turns):
    """Writers take credit and send steps, which arrive later."""
    limiter = Limiter(Rate(min_steps, ratio, slack))
    credit, queued = [0] * len(inserts), []

    def write(writer):
        if credit[writer] < (count := inserts[writer]):
            limiter.spend(writer, credit[writer])
            credit[writer] = limiter.grant(writer, count, now=0)
        if goes := credit[writer] >= count:
            credit[writer] -= count
            queued.append(writer)
        return goes

    def store():
        if goes := bool(queued):
            limiter.spend(writer := queued.pop(0), inserts[writer])
            limiter.added += inserts[writer]
        return goes

    largest = max(draw, ratio * max(inserts))
    bound = 64 * ratio + largest if slack is None else max(slack, largest)
    limiter.take(draw)  # It learns the draws' size.
    limiter.drawn = 0
    for turn in turns:
        {"s": store, "d": lambda: limiter.take(draw)}.get(
            turn, lambda t=turn: write(t % len(inserts))
        )()
        promised = ratio * (sum(inserts[writer] for writer in queued) + sum(credit))
        assert limiter.surplus + promised <= bound + 1e-6
        assert limiter.drawn == 0 or limiter.surplus >= -bound - 1e-6
    for _ in range(100):  # All but the first writer now idle, or are dead.
        if not (store() or limiter.take(draw) or write(0)):
            assert len(set(inserts)) > 1, "both sides wait"
            limiter.expire(now=2 * LEASE)  # Unlike sizes may cost one lease, once.
            credit[1:] = [0] * (len(inserts) - 1)
            inserts[1:] = [inserts[0]] * (len(inserts) - 1)
            assert write(0), "both sides wait"


sizes = st.integers(1, 4) | st.integers(1, 2000)


@pytest.mark.parametrize("runs", [150, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_no_sizes_or_slack_break_the_bound_or_stall_both_sides(runs):
    settings(max_examples=runs)(
        given(
            ratio=st.sampled_from([0.01, 0.3, 1, 8, 1000]),
            slack=st.none() | st.integers(0, 5000),
            min_steps=st.sampled_from([0, 1, 7, 500]),
            inserts=st.lists(sizes, min_size=1, max_size=4) | sizes.map(lambda size: [size] * 4),
            draw=sizes,
            turns=st.lists(st.sampled_from(["s", "s", "d", 0, 1, 2, 3]), min_size=30, max_size=100),
        )(check_a_run)
    )()


def test_the_credit_of_a_killed_writer_comes_back():
    limiter = Limiter(Rate(0, 1, 100))
    assert limiter.grant("killed", 100, now=0) == 100
    limiter.expire(now=LEASE)
    assert limiter.grant("other", 1, now=LEASE) == 0
    limiter.expire(now=LEASE + 0.1)
    assert limiter.grant("other", 1, now=LEASE) > 1
