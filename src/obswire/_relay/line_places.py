"""Sending on behalf of processes that are elsewhere, with their places in the line of senders."""

from collections.abc import Callable

from obswire._shm import native
from obswire._shm.arena_provider import ArenaProvider
from obswire._shm.local import LocalPort
from obswire._shm.messages import BlockSpec, Message
from obswire._shm.states import Outcome
from obswire._shm.waiting import Deadline, Expired, Steps


class LinePlacesPort(LocalPort):
    """A port that may have several places in line, and that keeps them between two sends.

    A place belongs to no message: whichever is served first takes the next message, so the order
    of messages holds. A place at the front stops the line, so `leave` when there is none to send.
    """

    def __init__(
        self, provider: ArenaProvider, places_wanted: Callable[[], int] = lambda: 1
    ) -> None:
        super().__init__(provider)
        self.places: list[native.Lease] = []
        self._places_wanted = places_wanted

    def leave(self, keep: int = 0) -> None:
        while len(self.places) > keep:
            self.places.pop().free()

    def _spec_for(
        self, arena: native.Arena, message: Message, deadline: Deadline
    ) -> Steps[BlockSpec]:
        if message.size > arena.max_message_size:  # the channel must grow first
            self.leave()
        return super()._spec_for(arena, message, deadline)

    def _acquire(
        self, arena: native.Arena, spec: BlockSpec, pickled: bool, deadline: Deadline, relayed: bool
    ) -> Steps[native.Lease]:
        served: list[native.Lease] = []

        def attempt() -> Outcome | native.Wait:
            """Try at every place, since one that is not tried for a while loses its turn."""
            wanted, waits = self._places_wanted(), []
            self.leave(keep=wanted)
            for index in range(wanted):
                if index == len(self.places):
                    self.places.append(native.Lease(arena))
                outcome = self.places[index].acquire(spec.size, spec.token, pickled, relayed)
                if outcome is Outcome.DONE:
                    served.append(self.places.pop(index))
                if isinstance(outcome, Outcome) or outcome.for_lock:
                    return outcome
                waits.append(outcome)
            return waits[0]

        try:
            room = self._wait_for_room(arena, attempt, spec.size, deadline)
            yield from self._senders.in_turn(room, deadline)
        except Expired:
            raise
        except BaseException:
            self.leave()
            raise
        return served.pop()
