"""A stand-in for a CUDA graph that works on the CPU.

Like the real thing, it replays the operators that it has recorded, on the same memory and with the same Python values.
Whatever a step does in Python alone is lost, and reading a value on the host is an error.
"""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from logitcache.runtime import graphs

_WAITING = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select")
counts = collections.Counter()  # "captures" and "replays"


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in _WAITING:
            raise RuntimeError(f"{operator} waits for the device")
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        known = {_storage(each) for each in tree_leaves(given) if isinstance(each, torch.Tensor)}
        fresh = {
            number: each.detach()
            for number, each in enumerate(tree_leaves(result))
            if isinstance(each, torch.Tensor) and _storage(each) not in known
        }
        if fresh or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.calls.append((operator, given, fresh))
        return result

    @torch.no_grad()
    def replay(self):
        counts["replays"] += 1
        for operator, (args, kwargs), fresh in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for number, tensor in fresh.items():
                tensor.copy_(results[number])


def capture(work, device):
    counts["captures"] += 1
    with Tape() as tape:
        outputs = work()
    return tape.replay, outputs


def install(put=setattr, capture=capture):
    """Makes the CPU a device that replays graphs."""
    counts.clear()
    put(graphs, "can_capture", lambda device: True)
    put(graphs, "capture", capture)
