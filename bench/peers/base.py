"""What the benchmarks ask of a transport.

`stream(source, depth, senders)` is a context manager that yields `run(count, read)`. Each call has
every sender send its next `count` messages, and passes each to `read`. What `read` returns stays
bound until the next has been read, like a program's `obs = batch["obs"]`. Nothing is under way
before or after a call, so timing it times all the work. `depth` bounds the messages under way.

`round_trips(source)`, where a transport has it, yields the same kind of function, which sends a
message to the other process and passes the answer to `read`, `count` times.
"""

import contextlib
from dataclasses import dataclass

from senders import Actors


class Pipe:
    """A one-way link, made by the receiver as `Pipe(like, depth, senders)` and handed on.

    `sender()` returns `send(value)` and `receiver()` returns `receive(count, read)`. Each is
    called once, in the process that uses the result.
    """

    hosts = Actors  # where its senders run
    one_cpu = False  # whether they are confined to one

    def close(self):
        """Free what garbage collection would not."""


@dataclass(frozen=True)
class Pushing:
    """A transport whose senders run freely and write into a `Pipe`."""

    pipe: type[Pipe]

    @contextlib.contextmanager
    def stream(self, source, depth, senders=1):
        hosts = self.pipe.hosts
        with contextlib.closing(self.pipe(next(source()), depth, senders)) as pipe:
            receive = pipe.receiver()
            with hosts.open(senders, source, pipe) as opened:

                def run(count, read):
                    with hosts.running(opened, "send", count):
                        receive(count * senders, read)

                yield run

    @contextlib.contextmanager
    def round_trips(self, source, depth=2):
        hosts, values = self.pipe.hosts, source()
        with (
            contextlib.closing(self.pipe(next(values), depth, 1)) as there,
            contextlib.closing(self.pipe(next(values), depth, 1)) as back,
            hosts.open(1, source, back, there) as opened,
        ):
            send, receive = there.sender(), back.receiver()

            def run(count, read):
                def read_and_ask_again(answer):
                    obs = read(answer)
                    send(next(values))
                    return obs

                with hosts.running(opened, "answer", count):
                    send(next(values))
                    receive(count - 1, read_and_ask_again)
                    receive(1, read)

            yield run
