"""From a trace to a network's widths: the sets of channels that can only be narrowed together."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from logitcache.models.narrowing.tracing import Axis, Trace

FIXED = -1


class Width(NamedTuple):
    layer: str  # the first that makes these channels
    channels: int  # of its narrowest tensor. Others have a multiple, such as a flattened one.
    block: int  # channels that are kept or dropped as one, such as a group of a grouped convolution


class Segment(NamedTuple):
    """A stretch of one dimension. There are several where tensors have been concatenated."""

    width: int  # its index, or FIXED
    size: int


Layout = tuple[Segment, ...]


class Coupling:
    def __init__(self, trace: Trace) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._fixed = list(trace.fixed)
        for first, second in trace.ties:
            self._merge(first, second)
        self._parts = self._match_joins(trace)
        self._sets = self._describe_sets(trace)

        self.widths: list[Width] = []
        self._indices: dict[Axis, int] = {}
        blamed: list[str] = []
        summed = self._summed_over(trace)
        for product in trace.products:
            root = self._root(product.outputs)
            found = self._sets[root]
            if found.blames and None not in found.blames:
                blamed.append(str(found.blames[0]))
            if not found.blames and root in summed and root not in self._indices and found.blocks > 1:
                self._indices[root] = len(self.widths)
                self.widths.append(Width(product.layer, found.channels, found.channels // found.blocks))
        self.obstacles = list(dict.fromkeys(blamed))
        """The layers whose channels cannot be narrowed, although a convolution or a linear layer makes them."""

    def layout(self, axis: Axis) -> Layout:
        root = self._root(axis)
        if root in self._indices or root not in self._parts or self._sets[root].blames:
            return (Segment(self._indices.get(root, FIXED), axis.size),)
        scale = axis.size // sum(part.size for part in self._parts[root])
        return tuple(Segment(width, size * scale) for part in self._parts[root] for width, size in self.layout(part))

    def _root(self, axis: Axis) -> Axis:
        while axis in self._parents:
            self._parents[axis] = self._parents.get(self._parents[axis], self._parents[axis])
            axis = self._parents[axis]
        return axis

    def _merge(self, first: Axis, second: Axis) -> bool:
        """Returns whether they were apart."""
        first, second = self._root(first), self._root(second)
        if first is not second:
            self._parents[second] = first
        return first is not second

    def _match_joins(self, trace: Trace) -> dict[Axis, tuple[Axis, ...]]:
        """Two concatenations that are tied must be so part by part. Returns the parts of each set that has any."""
        while True:
            parts_of: dict[Axis, tuple[Axis, ...]] = {}
            merged = False
            for join in trace.joins:
                known = parts_of.setdefault(self._root(join.whole), join.parts)
                if [part.size for part in known] != [part.size for part in join.parts]:
                    self._fixed.append((join.whole, join.layer))
                    continue
                for first, second in zip(known, join.parts):
                    merged |= self._merge(first, second)
            if not merged:
                return parts_of

    def _describe_sets(self, trace: Trace) -> dict[Axis, "_Set"]:
        sets: dict[Axis, _Set] = defaultdict(_Set)
        lone = [*(product.outputs for product in trace.products), *(join.whole for join in trace.joins)]
        for axis in [*self._parents, *self._parents.values(), *lone]:
            found = sets[self._root(axis)]
            found.channels = math.gcd(found.channels, axis.size)
            found.blocks = math.gcd(found.blocks, axis.size)
        for axis, count in trace.groups:
            sets[self._root(axis)].blocks = math.gcd(sets[self._root(axis)].blocks, count)

        parts_of: dict[Axis, list[Axis]] = defaultdict(list)
        for join in trace.joins:
            root = self._root(join.whole)
            parts_of[root] += join.parts
            if sets[root].blocks % join.whole.size:  # its groups would straddle the parts
                self._fixed.append((root, join.layer))
        for axis, blame in self._fixed:  # which grows: the parts of a fixed concatenation are fixed too
            found = sets[self._root(axis)]
            if blame not in found.blames:
                found.blames += (blame,)
                self._fixed += [(part, blame) for part in parts_of[self._root(axis)]]
        return sets

    def _summed_over(self, trace: Trace) -> set[Axis]:
        """The sets that a later layer reads, leaving out concatenations in favour of their parts."""
        waiting = [self._root(product.inputs) for product in trace.products if product.inputs]
        seen: set[Axis] = set()
        while waiting:
            root = waiting.pop()
            if root not in seen:
                seen.add(root)
                waiting += map(self._root, self._parts.get(root, ()))
        return seen - set(self._parts)


@dataclass
class _Set:
    """Axes that are tied."""

    channels: int = 0
    blocks: int = 0
    blames: tuple[str | None, ...] = ()  # it is fixed if there are any
