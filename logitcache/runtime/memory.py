"""What to do when the device's memory runs out."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from logitcache.errors import LogitcacheError

Result = TypeVar("Result")


class Reclaimable(Protocol):
    """Device memory that only saves time, and can be given back."""

    @property
    def can_shrink(self) -> bool: ...

    def shrink(self) -> None: ...


def with_room(
    work: Callable[[], Result], reclaimable: Reclaimable, advice: str, undo: Callable[[], None] | None = None
) -> Result:
    """Does the work. While it runs out of memory, undoes what it began, gives memory back and tries again."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if not reclaimable.can_shrink:
                raise out_of_memory(advice) from error
        # Outside the handler, whose traceback holds on to the failed attempt's tensors.
        reclaimable.shrink()
        if undo:
            undo()


def out_of_memory(advice: str) -> LogitcacheError:
    return LogitcacheError(
        f"The device is out of memory. {advice} Finished work is kept: the same command, with that change, resumes."
    )


class Snapshot:
    """A copy of some tensors' values, taken and put back in a few operators."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        self.copies = [tensor.clone() for tensor in self.tensors]
        # Only lists of one type are copied by a single kernel.
        self._groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor, copy in zip(self.tensors, self.copies):
            originals, copies = self._groups.setdefault(tensor.dtype, ([], []))
            originals.append(tensor)
            copies.append(copy)

    def take(self) -> None:
        for originals, copies in self._groups.values():
            torch._foreach_copy_(copies, originals)

    def restore(self) -> None:
        for originals, copies in self._groups.values():
            torch._foreach_copy_(originals, copies)
