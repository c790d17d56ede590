"""Making a worker like a process that the caller has just spawned.

Ray starts a worker with the folder, variables and signal mask that Ray itself was started with. So
the caller records its own, and a worker on the same node takes them over before it makes any
environment. What a process reads only as it starts goes into the worker's `runtime_env` as well.
Whatever the program has put into a `runtime_env` itself comes first.
"""

import contextlib
import os
import shlex
import signal
import sys
import warnings
from typing import Any

import gymnasium
import ray

from obswire import _ray
from obswire._memory.machine import usable_cpus
from obswire._ray import unpickling
from obswire._ray.resources import accelerator_variables
from obswire.envs._messages import dumps
from obswire.envs._recipe import portable

# Variables that the loader, Python or numpy read before a worker runs any code of ours. No others
# go into the `runtime_env`, which Ray logs: they may be secrets.
_START_PREFIXES = ("LD_", "DYLD_", "MALLOC_", "PYTHON", "LC_", "OMP_", "OPENBLAS_", "MKL_", "NPY_")
_START_NAMES = ("LANG", "TZ", "TMPDIR")
# Keys of a `runtime_env` that give a worker another Python or further modules, and the variables
# by which they do that.
_PYTHON_KEYS = {"pip", "uv", "conda", "image_uri", "container"}
_MODULE_KEYS = {"working_dir", "py_modules"}
_PYTHON_VARIABLES = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}


class Surroundings:
    """The caller's process as it is now. `runtime_env` is the one that it gives its workers."""

    def __init__(self, runtime_env: dict[str, Any]) -> None:
        job = dict(ray.get_runtime_context().runtime_env)
        # A task or an actor runs in its `runtime_env` already, and a driver does not.
        unapplied = {} if _ray.is_worker() else job
        self._runtime_env, self._node = dict(runtime_env), _ray.node_id()
        self._kept_variables = {*runtime_env.get("env_vars", ()), *unapplied.get("env_vars", ())}
        own_code = _PYTHON_KEYS | _MODULE_KEYS | {"py_executable"}
        if runtime_env.keys() & own_code or unapplied.keys() & _PYTHON_KEYS:
            self._kept_variables |= _PYTHON_VARIABLES
        self._job_uploads_modules = bool(job.keys() & _MODULE_KEYS)
        self._is_uv_run = "uv run " in job.get("py_executable", "")
        self._path = [os.path.abspath(folder) for folder in sys.path]
        self._folder, self._variables, self._argv = os.getcwd(), dict(os.environ), list(sys.argv)
        self._specs = _pickled_registry()
        if sys.platform != "win32":
            self._niceness = os.nice(0)
            self._blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            if _ray.is_worker():  # Ray has blocked it here, and not the program
                self._blocked_signals.discard(signal.SIGINT)
        if sys.platform == "linux":
            self._cpus = os.sched_getaffinity(0)

    def runtime_env(self, is_near: bool) -> dict[str, Any]:
        """For a worker, which may be known to start on the caller's node."""
        given = self._runtime_env
        if sys.platform == "win32":
            return given
        variables = {
            # Ray makes workers nice, and a caller that spins on their core would not let them run.
            "RAY_worker_niceness": "0",
            # Ray before 2.56 hides all GPUs from an actor that reserves none.
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        }
        own = {}
        if is_near:
            variables["OMP_NUM_THREADS"] = str(usable_cpus())  # or Ray would make it 1
            for name, value in self._variables.items():
                if name.startswith(_START_PREFIXES) or name in _START_NAMES:
                    variables[name] = value
            variables["PYTHONPATH"] = os.pathsep.join(self._path)
            if self._is_uv_run:  # Ray would have uv install everything again, in a copy
                own["py_executable"] = shlex.quote(sys.executable)
        variables = {name: variables[name] for name in variables.keys() - self._kept_variables}
        return own | given | {"env_vars": variables | given.get("env_vars", {})}

    def adopt(self) -> None:
        """Called in a worker. One in another container may share the node but not the folder."""
        is_near = self._node == _ray.node_id() and os.access(self._folder, os.X_OK)
        self._adopt_path(is_near)
        if is_near:
            self._adopt_process()
        if sys.platform != "win32":
            _unblock_signals_except(self._blocked_signals)
            # A waiter gives way only to a process of its own priority.
            os.nice(max(self._niceness - os.nice(0), 0))
        # Importing an environment's module may register it a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        specs = {}
        for name, spec in self._specs.items():
            with contextlib.suppress(Exception):
                specs[name] = unpickling.loads(spec)
        gymnasium.registry.update(specs)

    def _adopt_path(self, is_near: bool) -> None:
        """On another node, the caller's folders may hold older code than the job has uploaded."""
        if "PYTHONPATH" in self._kept_variables or (self._job_uploads_modules and not is_near):
            first, rest = sys.path, self._path
        else:
            first, rest = self._path, sys.path
        sys.path[:] = first + [folder for folder in rest if folder not in first]

    def _adopt_process(self) -> None:
        if "working_dir" not in self._runtime_env:
            os.chdir(self._folder)
        sys.argv[:] = self._argv
        kept = self._kept_variables | accelerator_variables() | {"PYTHONBREAKPOINT"}
        own = {name: os.environ[name] for name in os.environ if name in kept or name[:4] == "RAY_"}
        variables = self._variables | own
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Ray's cgroup may have none of these CPUs
                os.sched_setaffinity(0, self._cpus)


def _pickled_registry() -> dict[str, bytes]:
    specs = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # most are of no concern to these environments
            specs[name] = dumps(portable(spec))
    return specs


if sys.platform != "win32":

    def _unblock_signals_except(blocked: set[int | signal.Signals]) -> None:
        """Ray blocks SIGINT, so that Ctrl-C does not end a worker, and children inherit the mask.

        A handler that does nothing protects the worker too, and is not passed on to a new program.
        """

        def restore_handlers() -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

        signal.signal(signal.SIGINT, lambda *_: None)
        signal.siginterrupt(signal.SIGINT, False)
        os.register_at_fork(after_in_child=restore_handlers)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
