"""Every transport that the benchmarks compare, obswire among them."""

from peers.via_faster_fifo import FASTER_FIFO
from peers.via_iceoryx2 import ICEORYX2
from peers.via_memcpy import MEMCPY
from peers.via_obswire import OBSWIRE
from peers.via_ray import RAY_PEERS

TRANSPORTS = (OBSWIRE, ICEORYX2, FASTER_FIFO, *RAY_PEERS)

__all__ = ["MEMCPY", "TRANSPORTS"]
