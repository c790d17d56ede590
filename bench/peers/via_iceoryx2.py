"""iceoryx2's publish-subscribe, lossless and polled, with numpy views laid over its loans."""

import ctypes
import functools
import uuid

from senders import Children

from peers.base import Pipe
from peers.layout import ALIGNMENT, Layout, fill


class IceoryxPipe(Pipe):
    hosts = Children

    def __init__(self, like, depth, senders):
        self._name = f"bench-{uuid.uuid4().hex}"
        self._layout = Layout(like)
        self._depth = depth
        self._senders = senders

    def _open(self):
        """The module, the service, and a function from a loan's address to its views."""
        import iceoryx2 as iox

        # A payload of fixed size is quicker to loan than a slice.
        class Payload(ctypes.Structure):
            _fields_ = (("data", ctypes.c_uint8 * self._layout.size),)

        # Loans come from a pool, so the views of each one need making only once.
        @functools.cache
        def views_at(address):
            return self._layout.views(Payload.from_address(address).data)

        iox.set_log_level(iox.LogLevel.Error)
        node = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        service = (
            node.create(iox.ServiceType.Ipc)
            .service_builder(iox.ServiceName.new(self._name))
            .publish_subscribe(Payload)
            .payload_alignment(iox.Alignment.new(ALIGNMENT))
            .max_nodes(self._senders + 1)
            .max_publishers(self._senders)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(self._depth)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(False)
            .open_or_create()
        )
        return iox, service, views_at

    def sender(self):
        iox, service, views_at = self._open()
        loan = (
            service.publisher_builder()
            .max_loaned_samples(1)
            .backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
            .create()
            .loan_uninit
        )

        def send(value):
            sample = loan()
            fill(views_at(sample.payload_ptr), value)
            sample.assume_init().send()

        return send

    def receiver(self):
        _, service, views_at = self._open()
        poll = service.subscriber_builder().create().receive

        def receive(count, read):
            for _ in range(count):
                while (sample := poll()) is None:
                    pass
                _obs = read(views_at(sample.payload_ptr))
                sample.delete()

        return receive
