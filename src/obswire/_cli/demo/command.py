"""`obswire demo`: actors stream frames to a learner, on a Ray that is started for the purpose."""

import argparse
import contextlib
import importlib.util
import logging
from collections.abc import Iterator

import ray

from obswire._cli.demo import inference, vector
from obswire._cli.demo.game import Player
from obswire._cli.demo.runs import DemoPlan, Result, Runs
from obswire._errors import CapacityError, ObswireError
from obswire._memory import sizing
from obswire._memory.admission import safe_store_size
from obswire._ray.offline import offline_environment
from obswire._replay.budget import admit
from obswire._units import exact_size, format_size, parse_size

_EXTRA = ("ale_py", "gymnasium", "tqdm")
_DEFAULTS = {"steps": 5000, "actors": 1, "env": "ALE/MsPacman-v5", "store_size": "100MiB"}
_SERVICE_DEFAULTS = {"steps": 32_000, "actors": 8, "env": "CartPole-v1"}
_VECTOR_DEFAULTS = {"steps": 64_000, "actors": 16, "env": "CartPole-v1"}
_OTHER_DEFAULTS = {"service": _SERVICE_DEFAULTS, "vector": _VECTOR_DEFAULTS}
_ROW = "{:<12}{:>9}{:>15}{:>8}{:>13}{:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    options = (
        ("--steps", _count, "N", "steps in each run, over all actors"),
        ("--actors", _count, "N", "actors that play, or with --vector, environments"),
        ("--env", str, "ID", "a Gymnasium environment that observes arrays"),
        ("--store-size", _store_size, "SIZE", "the size of Ray's object store"),
    )
    for flag, kind, metavar, text in options:
        name = flag[2:].replace("-", "_")
        other = "".join(
            f"; with --{demo}, {own[name]}" for demo, own in _OTHER_DEFAULTS.items() if name in own
        )
        text += f" (default: {_DEFAULTS[name]}{other})"
        parser.add_argument(flag, type=kind, metavar=metavar, help=text)
    parser.set_defaults(store_size=_DEFAULTS["store_size"])
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--service",
        action="store_true",
        help="show central inference instead: one policy picks the actions of all actors",
    )
    kinds.add_argument(
        "--vector",
        action="store_true",
        help="compare vector environments instead: Gymnasium's sync and async ones, and obswire's",
    )
    kinds.add_argument(
        "--keep",
        action="store_true",
        help="have the learner append every step to a list, and check the frames at the end",
    )


def run(args: argparse.Namespace) -> int:
    """Make the runs, and print a table of them."""
    _require_extra()
    own = next((own for demo, own in _OTHER_DEFAULTS.items() if getattr(args, demo)), {})
    for name, default in (_DEFAULTS | own).items():
        setattr(args, name, getattr(args, name) or default)
    step_bytes = 2 * Player(args.env, seed=0).step()["obs"].nbytes
    plan = DemoPlan(args.env, args.steps, args.actors, args.store_size, args.keep, step_bytes)
    _require_memory(plan)
    if args.service:
        return _run_service(plan)
    if args.vector:
        return _run_vector(plan)
    print(_title(plan), flush=True)
    results = _compare(plan)
    print("", *_table(plan, results), sep="\n")
    for result in results:
        if result.intact not in (None, plan.steps):
            raise ObswireError(
                f"only {result.intact:,} of {plan.steps:,} steps arrived intact on {result.name}. "
                "Please report this, with the output of `obswire doctor`."
            )
    return 0


def _run_service(plan: DemoPlan) -> int:
    policy, steps = inference.DemoPolicy(plan.env), -(-plan.steps // plan.actors)
    print(
        f"{plan.env}: one policy for {plan.actors} actors, each taking {steps:,} steps", flush=True
    )
    with _own_ray(plan, cpus=plan.actors):
        runs = inference.compare(plan.env, policy, plan.actors, steps)
    print("", *inference.table(runs), sep="\n")
    if runs[0].checksums != runs[1].checksums:
        raise ObswireError(
            "the actors got other actions on obswire than on plain Ray. Unless the environment "
            "ignores its seed, please report this, with the output of `obswire doctor`."
        )
    print("Every actor got the same actions in both runs.")
    return 0


def _run_vector(plan: DemoPlan) -> int:
    steps = -(-plan.steps // plan.actors)
    print(f"{plan.env}: {plan.actors} environments, each taking {steps:,} steps", flush=True)
    runs = vector.on_gymnasium(plan.env, plan.actors, steps)  # which forks, so before Ray starts
    with _own_ray(plan, cpus=None):
        runs.append(vector.on_ray(plan.env, plan.actors, steps))
    print("", *vector.table(runs), sep="\n")
    if len({run.checksum for run in runs}) > 1:
        raise ObswireError(
            "the vector environments gave different results. Unless the environment ignores its "
            "seed, please report this, with the output of `obswire doctor`."
        )
    print("All three gave the same rewards, and ended on the same observations.")
    return 0


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def _store_size(text: str) -> int:
    try:
        size = parse_size(text, "SIZE")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < sizing.MIN_STORE:
        least = exact_size(sizing.MIN_STORE)
        raise argparse.ArgumentTypeError(f"Ray's smallest store is {least}, not {size:,}")
    return size


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ObswireError(
            f"this needs the `demo` extra, and {', '.join(missing)} cannot be imported. Install "
            'obswire again with it: `pip install ".[demo]"` in its source folder.'
        )


def _require_memory(plan: DemoPlan) -> None:
    # Ray can keep a store of the default size in its temp folder when /dev/shm is too small.
    if plan.store_size > (safe := max(safe_store_size(), 100 * sizing.MiB)):
        raise CapacityError(
            f"--store-size is {exact_size(plan.store_size)}, but {exact_size(safe)} is the most "
            "that is safe here. Lower it; `obswire doctor` shows what sets the limit."
        )
    kept = plan.steps * plan.step_bytes if plan.keep else 0
    needed = plan.store_size + plan.actors * sizing.PROCESS_MEMORY + kept
    admit(needed, "this run", "lower --actors" + ", or --steps, or leave out --keep" * plan.keep)


def _compare(plan: DemoPlan) -> list[Result]:
    with _own_ray(plan, cpus=plan.actors):
        runs = Runs(plan)
        return [runs.without_sending(), runs.on_obswire(), runs.on_plain_ray()]


@contextlib.contextmanager
def _own_ray(plan: DemoPlan, cpus: int | None) -> Iterator[None]:
    with offline_environment():
        try:
            _start_ray(plan, cpus)
            yield
        finally:
            ray.shutdown()


def _start_ray(plan: DemoPlan, cpus: int | None) -> None:
    try:
        ray.init(
            "local",  # never a cluster that is running, whatever RAY_ADDRESS says
            num_cpus=cpus,
            object_store_memory=plan.store_size,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:  # Ray raises the base class itself
        raise ObswireError(f"Ray did not start: {error}") from None


def _title(plan: DemoPlan) -> str:
    return (
        f"{plan.env}: {plan.steps:,} steps of {format_size(plan.step_bytes)} from {plan.actors} "
        f"actor{'s' * (plan.actors > 1)}, in a store of {format_size(plan.store_size)}"
        + "; the learner keeps them all"
        * plan.keep
    )


def _table(plan: DemoPlan, results: list[Result]) -> Iterator[str]:
    alone, *senders = results
    yield _ROW.format("", "steps/s", "of no sending", "MB/s", "store peak", "intact", "overflow")
    yield _ROW.format(alone.name, f"{plan.steps / alone.seconds:,.0f}", *[""] * 5).rstrip()
    for result in senders:
        rate = plan.steps / result.seconds
        yield _ROW.format(
            result.name,
            f"{rate:,.0f}",
            f"{alone.seconds / result.seconds:.0%}",
            f"{rate * plan.step_bytes / 1e6:,.1f}",
            format_size(result.store_peak),
            f"{result.intact:,}",
            ", ".join(result.overflows) or "none",
        )
