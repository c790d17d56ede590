"""Workers that are used again from test to test, since starting one takes a second."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("gymnasium") else ["test_*.py"]


@pytest.fixture(scope="package")
def lender():
    from envs.lending import Lender

    lender = Lender()
    yield lender
    lender.dismiss()


@pytest.fixture
def lent(cluster, lender):
    """Vector envs made in this test borrow their actors. They must be closed in good order."""
    with lender.lending():
        yield


@pytest.fixture
def far(monkeypatch):
    """Commands go as they would to another node."""
    from obswire.envs._links import WorkerLinks

    monkeypatch.setattr(WorkerLinks, "is_near", lambda self, node: False)
