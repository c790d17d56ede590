"""A script that runs an environment under `AsyncVectorEnv` and ours, and records what it saw.

It starts or joins Ray first, and then changes all that a spawned process inherits. Its folder has
one copy of the module `probed`, and the folder `checkout` there has another.
"""

import atexit
import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym

import obswire as ow
from obswire.envs import RayVectorEnv

IS_POSIX = sys.platform != "win32"
SIMULATOR = "import time\ntry: print(flush=True); time.sleep(60)\nexcept KeyboardInterrupt: exit(7)"


class Probe(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self):
        import probed

        self.is_in_caller = os.environ["CALLER"] == str(os.getpid())
        self.seen = {
            "module": probed.COPY,
            "path": sys.path[:],
            "python": sys.executable,
            "argv": sys.argv,
            "folder": os.getcwd(),
            "variables": dict(os.environ),
            "hash": hash("seeded"),
        }
        if self.is_in_caller:
            return  # `AsyncVectorEnv` makes one in the caller too, to learn its spaces
        self.log = open("left/attribute", "w")  # noqa: SIM115
        probed.log = open("left/global", "w")  # noqa: SIM115
        for log in (self.log, probed.log):
            log.write("never closed")
        atexit.register(Path("left/exit handler").write_text, "ran")
        if IS_POSIX:
            self.seen["blocked"] = sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"never closed", ctypes.c_void_p(libc.fopen(b"left/stdio", b"w")))
            command = [sys.executable, "-c", SIMULATOR]
            self.simulator = subprocess.Popen(command, stdout=subprocess.PIPE)
            self.simulator.stdout.readline()
        if sys.platform == "linux":
            self.seen["cpus"] = sorted(os.sched_getaffinity(0))

    def close(self):
        if self.is_in_caller:
            return
        threading.Timer(0.1, Path("left/thread").write_text, ["finished"]).start()
        if IS_POSIX:
            self.simulator.send_signal(signal.SIGINT)
            Path("left/simulator").write_text(f"ended with {self.simulator.wait(10)}")

    def start_a_process(self):
        multiprocessing.get_context("spawn").Process(target=idle).start()


def idle():
    pass


def observe(envs):
    (seen,) = envs.get_attr("seen")
    envs.close()
    seen["left"] = {path.name: path.read_text() for path in Path("left").iterdir()}
    for path in Path("left").iterdir():
        path.unlink()
    return seen


def main():
    def handler(*_):
        pass

    signal.signal(signal.SIGTERM, handler)
    ow.Channel().destroy()
    assert signal.getsignal(signal.SIGTERM) is handler

    sys.path.insert(0, os.path.abspath("checkout"))
    Path("run/left").mkdir(parents=True)
    os.chdir("run")
    os.environ.update(NEW="${HOME}", CUDA_VISIBLE_DEVICES="3", PYTHONHASHSEED="5")
    os.environ["CALLER"] = str(os.getpid())
    del os.environ["USERPROFILE"]
    if IS_POSIX:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    if sys.platform == "linux":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    ours = RayVectorEnv([Probe])
    try:
        ours.call("start_a_process")
    except Exception as error:
        assert "Move them into a module" in "".join(error.__notes__), error
    else:
        raise AssertionError("The manual says that this is refused.")
    report = {"ours": observe(ours)}
    report["theirs"] = observe(gym.vector.AsyncVectorEnv([Probe], context="spawn"))
    Path("../report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
