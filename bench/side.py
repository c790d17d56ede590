"""A process that runs one entry at a time, a round whenever alternate.py asks for one."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Listener

import psutil
from harness import all_cases, seconds_for, warm_up

_SETTLING = 0.02  # seconds for the timers that came due while a side was suspended
_PATIENCE = 300  # seconds, after which a side counts as stuck


class SideError(Exception):
    """An entry failed, or its process died or is stuck."""


class Side:
    """The driver's end. `source` is a folder to import obswire from."""

    def __init__(self, source=None):
        environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._suspended = []
        with Listener() as listener:
            command = [sys.executable, __file__, listener.address]
            self._process = psutil.Popen(
                command, env=environment, stdout=self._log, stderr=subprocess.STDOUT
            )
            self._connection = listener.accept()
        self.alive = True

    def ask(self, *request):
        """The answer to a request. After a failure, the side is of no more use."""
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(request)
            if self._connection.poll(_PATIENCE):
                return self._connection.recv()
        self.kill()
        self._log.seek(0)
        raise SideError(self._log.read()[-3000:] or "no answer")

    def play(self, *request):
        """Run just for one request."""
        self.resume()
        time.sleep(_SETTLING)
        answer = self.ask(*request)
        self.suspend()
        return answer

    def suspend(self):
        self._suspended = self._processes()
        _each(psutil.Process.suspend, self._suspended)

    def resume(self):
        _each(psutil.Process.resume, reversed(self._suspended))
        self._suspended = []

    def kill(self):
        _each(psutil.Process.kill, self._processes())
        self._process.wait()
        self.alive = False

    def close(self):
        if self.alive:
            self.resume()
            with contextlib.suppress(OSError, psutil.TimeoutExpired):
                self._connection.send(("exit",))
                self._process.wait(30)
            self.kill()

    def _processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []


def _each(action, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


def serve(driver):
    import clusters

    entries = {case.id(entry): (case, entry) for case in all_cases() for entry in case.entries}
    opened = contextlib.ExitStack()
    while True:
        answer = None
        match driver.recv():
            case "open", name:
                case, entry = entries[name]
                clusters.use(entry.ray)
                run, count = opened.enter_context(entry.open()), case.fewest
            case ("warm up",):
                count = warm_up(case, run)
            case ("round",):
                answer = seconds_for(run, count) / (count * case.operations)
            case ("close",):
                run = None
                opened.close()
            case ("exit",):
                return clusters.use(None)
        driver.send(answer)


if __name__ == "__main__":
    connection = Client(sys.argv[1])
    try:
        serve(connection)
    except Exception:
        traceback.print_exc()
        connection.close()
        time.sleep(5)  # the driver kills what this process started, and finds it only through it
