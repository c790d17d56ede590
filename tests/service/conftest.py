from concurrent.futures import ThreadPoolExecutor

import pytest

import obswire as ow


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def service(cluster, threads):
    """An open service of the default capacity. Its end frees any thread that waits on it."""
    with ow.Service() as opened:
        yield opened
