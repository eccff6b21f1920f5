"""Send a pass's inputs to the device in one transfer, to where a graph reads them.

A message is nested tuples of the host's tensors and of constants. The device waits while the host
prepares one, so all that depends only on a message's layout is worked out once.
"""

from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.fusion import tensors_in
from specdec.model.blocks import bucket

Message = TypeVar("Message")

_SMALLEST_INBOX, _ALIGNMENT, _MOST_LAYOUTS = 1 << 16, 16, 256


class _Route(NamedTuple):
    """For the messages of one layout."""

    # A message's bytes on the host, and each tensor's part of them.
    packed: Tensor
    parts: list[np.ndarray]
    # Those bytes on the device, and the message that they make.
    received: Tensor
    message: Any


class Inbox:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Every message goes to the start of these: first on the host, then on the device.
        self._outbox = self._bytes = torch.empty(0, dtype=torch.uint8)
        self._routes: dict[Hashable, _Route] = {}
        # By `id`: each tuple of the routes' messages, and its identity. Keeping it keeps its `id`.
        self._identities: dict[int, tuple[tuple, Hashable]] = {}

    def send(self, message: Message) -> Message:
        """The same message on the device. It is valid until the next one."""
        arrays: list[np.ndarray] = []
        layout = _layout(message, arrays)
        if (route := self._routes.get(layout)) is None:
            route = self._new_route(message)
            self._routes[layout] = route
        for part, array in zip(route.parts, arrays, strict=True):
            part[...] = array
        # The pinned copy lasts until the transfer is done, so the outbox is free at once.
        packed = route.packed if self._device.type == "cpu" else route.packed.pin_memory()
        route.received.copy_(packed, non_blocking=True)
        return route.message

    def identity(self, value: Any) -> Hashable:
        """What a graph depends on. It holds no store, as that would keep an old cache alive."""
        if isinstance(value, tuple):
            known = self._identities.get(id(value))
            return known[1] if known else tuple(map(self.identity, value))
        if isinstance(value, Tensor):
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        if hasattr(value, "stores"):
            return self.identity(value.stores)
        if hasattr(value, "__self__"):
            return value.__func__, self.identity(value.__self__)
        return value

    def _new_route(self, message: Any) -> _Route:
        tensors = tensors_in(message)
        sizes = (each.nbytes + -each.nbytes % _ALIGNMENT for each in tensors)
        *offsets, size = accumulate(sizes, initial=0)
        if size > len(self._bytes) or len(self._routes) >= _MOST_LAYOUTS:
            self._identities, self._routes = {}, {}
        if size > len(self._bytes):
            self._outbox = torch.zeros(bucket(size, _SMALLEST_INBOX), dtype=torch.uint8)
            self._bytes = torch.empty_like(self._outbox, device=self._device)

        def parts_of(whole: Tensor) -> Iterator[Tensor]:
            for each, offset in zip(tensors, offsets, strict=True):
                yield whole[offset : offset + each.nbytes].view(each.dtype).view(each.shape)

        on_host = [part.numpy() for part in parts_of(self._outbox)]
        received = self._with_tensors(message, parts_of(self._bytes))
        return _Route(self._outbox[:size], on_host, self._bytes[:size], received)

    def _with_tensors(self, value: Any, tensors: Iterator[Tensor]) -> Any:
        if not isinstance(value, tuple):
            return next(tensors) if isinstance(value, Tensor) else value
        own = getattr(value, "_make", tuple)([self._with_tensors(part, tensors) for part in value])
        self._identities[id(own)] = own, self.identity(own)
        return own


def _layout(value: Any, arrays: list[np.ndarray]) -> Hashable:
    """All of a message but its tensors' values, which are added to `arrays`."""
    if isinstance(value, tuple):
        return type(value), *[_layout(part, arrays) for part in value]
    if isinstance(value, Tensor):
        arrays.append(array := value.numpy())
        return array.shape, array.dtype
    return value
