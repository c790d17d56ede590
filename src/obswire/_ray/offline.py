"""A throwaway Ray on this machine that talks to nobody else, for the demo and the tests."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

from obswire._ray import runtime


@contextlib.contextmanager
def offline_environment() -> Iterator[None]:
    """Set the environment so that a Ray started inside sends nothing off this machine.

    Even with usage statistics off, a starting node asks the cloud metadata addresses which
    provider it runs on, unless it finds a cluster config in the home folder.
    """
    runtime.shut_down_without_console()
    with tempfile.TemporaryDirectory(prefix="obswire-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONUSERBASE": site.getuserbase(),  # workers still find `pip install --user`
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # bind 127.0.0.1 only, on any system
        }
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        # Ray read the last variable when it was imported, so this process needs telling too.
        was_open = runtime.allow_remote_nodes(False)
        try:
            yield
        finally:
            runtime.allow_remote_nodes(was_open)
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
