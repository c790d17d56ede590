"""The `obswire` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NoReturn

import ray

from obswire._cli import doctor
from obswire._cli.demo import command as demo
from obswire._errors import ObswireError

_COMMANDS = {
    "demo": (demo, "stream Atari frames to a learner on a private Ray, beside plain Ray"),
    "doctor": (doctor, "measure this machine and a running cluster, and say what to fix"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 1 if it failed, 2 for bad arguments and 130 after Ctrl-C."""
    args = _parser().parse_args(argv)
    command, _ = _COMMANDS[args.command]
    try:
        return int(command.run(args))
    except (ObswireError, OSError, ray.exceptions.RayError) as error:
        print(f"obswire {args.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"obswire {args.command}: interrupted", file=sys.stderr)
        return 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="obswire", description="Move observations between Ray processes.")
    parser.add_argument("--version", action="version", version=f"obswire {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,doctor}")
    for name, (command, summary) in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("obswire")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed: run from source)"


def _one_line(error: BaseException) -> str:
    """What went wrong, without the traceback that Ray puts in the text of a task's error."""
    if isinstance(error.__cause__, ray.exceptions.RayError):
        error = error.__cause__
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return " ".join(str(error).split()) or type(error).__name__
