"""The kinds and states of a channel, which Python and the extension share."""

import enum


class Pattern(enum.Enum):
    """How messages get from senders to receivers."""

    CHANNEL = "channel"  # each message is lent to one receiver
    QUEUE = "queue"  # the same by copy, with one order and one size for all nodes
    LATEST = "latest"  # every reader copies or pins the newest message
    SERVICE = "service"  # each message is a call, which one server answers


class OnFull(enum.Enum):
    """What a sender does when there is no room."""

    BLOCK = "block"
    DROP_OLDEST = "drop_oldest"


class Compression(enum.Enum):
    """Whether messages are compressed between nodes."""

    AUTO = "auto"
    ALWAYS = True
    NEVER = False


class Flag(enum.IntFlag):
    """What has happened to an arena. The values are those in the C headers."""

    DESTROYED = 1
    MOVED = 2  # the channel has grown or shrunk, and goes on in another arena
    NO_SENDERS = 4  # senders are refused, unless they relay for another node
    NO_MORE_MESSAGES = 8  # nothing more will come
    FAILED = 16  # it was closed because a task given to `close_after` failed
    NO_SERVER = 32  # it is a closed service, and its servers have stopped answering


class Outcome(enum.Enum):
    """How an attempt ended, if it need not be repeated."""

    DONE = enum.auto()
    MUST_GROW = enum.auto()  # there is no room, and the channel should grow
    UNFIT = enum.auto()  # a message is larger than the caller's limit, or than the room left
    STALE = enum.auto()  # a message was replaced while it was read


class Ending(enum.IntEnum):
    """How a call to a service ended. The values are those in the C headers."""

    LOST = 0  # the service no longer knows of it
    ANSWERED = 3
    FAILED = 4  # its reply is the server's error
    DROPPED = 5  # its server let go of it without a reply
    ORPHANED = 6  # its server died


class EndReason(enum.StrEnum):
    """Why a channel, a `Latest` or a service cannot be used. Each is also its error's text."""

    NOT_JOINED = "This process has not joined its shared memory."
    MOVED = "It has moved to memory of another size."
    FORKED = "A forked child cannot use its parent's handle. Use a Ray task or actor."
    CLOSED = (
        "It was closed, by `close()` or `close_after()`: nothing can be sent, and nothing comes "
        "after what it held then. To go on, make a new one."
    )
    DESTROYED = (
        "It was destroyed, by `destroy()` or by the end of its creator's `with` block. To let "
        "receivers finish first, use `close()`."
    )
    KEEPER_GONE = (
        "It is gone: it was destroyed, or the process that created it ended, or its keeper actor "
        "or that actor's node died. Create it in a process that outlives its users."
    )
    RAY_SHUT_DOWN = (
        "It belongs to a Ray that this process has since left with `ray.shutdown()`, or to the "
        "parent of this forked process. Create a new one."
    )


class Moved(Exception):
    """The arena has been replaced, and nothing was done. A port joins the new one and goes on."""


class Rerouted(Exception):
    """This node can have no arena any more, and nothing was done. The proxy takes over."""


class NoRow(Exception):
    """The arena has no row for another process."""
