"""The net effect of a run of reshapes and permutes, and the fewest ops that have it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.ir import Op, Tensor
from placesim.ir.op import Scalar
from placesim.ir.tensor import dense_strides
from placesim.passes.splicing import Splice

_RESHAPES = frozenset(("broadcast", "expand_dims", "flatten2d", "identity", "reshape", "squeeze"))


class Run(NamedTuple):
    """Elements that lie at equal steps in the source."""

    stride: int
    size: int


def is_reshape(op: Op) -> bool:
    """Return whether an op only gives its operand's elements another shape, or the same one."""
    if op.operator not in _RESHAPES or not op.inputs or len(op.outputs) != 1:
        return False
    x, out = op.inputs[0], op.outputs[0]
    return (x.elements, x.dtype) == (out.elements, out.dtype) and not (x.strides or out.strides)


def find_perm(op: Op) -> tuple[int, ...] | None:
    """Return the order in which a plain permute takes its operand's axes, or else None."""
    perm = op.attrs.get("perm") if op.operator == "transpose" and len(op.outputs) == 1 else None
    if not (isinstance(perm, tuple) and op.inputs and {*map(type, perm)} <= {int}):
        return None
    return _check_perm(perm, op.inputs[0].shape, op.outputs[0].shape)


@lru_cache(maxsize=1024)
def _check_perm(
    perm: tuple[Scalar, ...], shape: tuple[int, ...], result: tuple[int, ...]
) -> tuple[int, ...] | None:
    axes = tuple(int(at) % max(len(shape), 1) for at in perm)
    is_valid = sorted(axes) == list(range(len(shape)))
    return axes if is_valid and result == tuple(shape[at] for at in axes) else None


class Rearrangement(NamedTuple):
    """The order in which a result holds the elements of its source, as nested runs."""

    runs: tuple[Run, ...]

    @classmethod
    def of(cls, source: Tensor, ops: Iterable[Op] = ()) -> Rearrangement | None:
        """Return what the permutes among some ops do to a source, if one permute can do that."""
        found: Rearrangement | None = cls(_merge([Run(1, source.elements)]))
        for op in ops:
            if found and (perm := find_perm(op)):
                found = found.permute(op.inputs[0].shape, perm)
        return found

    @property
    def is_view(self) -> bool:
        """Whether the elements stay in their order."""
        return len(self.runs) < 2

    def permute(self, shape: Sequence[int], perm: Sequence[int]) -> Rearrangement | None:
        """Return this order after it is given a shape and permuted, unless that tears a run."""
        return _permute(self, tuple(shape), tuple(perm))

    def emit(self, splice: Splice, source: Tensor, shape: Sequence[int]) -> Tensor:
        """Add the ops that give `source` this order and a shape, and return their result.

        The permute works on the axes of the result or of the source where it can, as exporters'
        do, and otherwise on as few axes as possible.
        """
        if not self.is_view:
            before, perm = self._plan_permute(source.shape, shape)
            source = splice.transpose(splice.reshape(source, before), perm)
        return splice.reshape(source, shape)

    def _plan_permute(
        self, source: Sequence[int], result: Sequence[int]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape that the one permute reads, and its order of axes."""
        axes = self.split(result)
        if axes and all(len(each) < 2 for each in axes):
            runs = [each[0] if each else None for each in axes]
        elif cut := self._cut_at(source):
            rest = iter(cut)
            runs = [next(rest) if size > 1 else None for size in source]
        else:
            runs = list(self.runs)
        # An axis of size 1 stays where it is.
        places = [at for at, run in enumerate(runs) if run]
        place_of = dict(zip(sorted(filter(None, runs), reverse=True), places, strict=True))
        perm = tuple(place_of[run] if run else at for at, run in enumerate(runs))
        sizes = {place: run.size for run, place in place_of.items()}
        return tuple(sizes.get(at, 1) for at in range(len(runs))), perm

    def _cut_at(self, source: Sequence[int]) -> list[Run] | None:
        """Return the source's own axes in the result's order, if no run ends inside one."""
        axes = [Run(*each) for each in zip(dense_strides(tuple(source)), source, strict=True)]
        cut = []
        for run in self.runs:
            end = run.stride * run.size
            inside = [axis for axis in axes if axis.size > 1 and run.stride <= axis.stride < end]
            if prod(axis.size for axis in inside) != run.size or inside[-1].stride != run.stride:
                return None
            cut += inside
        return cut

    def split(self, shape: Sequence[int]) -> list[list[Run]] | None:
        """Return the runs that make up each axis of a shape, unless an axis tears one."""
        left, axes = list(reversed(self.runs)), list[list[Run]]()
        for size in shape:
            axes.append([])
            while size > 1 and left:
                stride, length = left.pop()
                taken = min(size, length)
                if max(size, length) % taken:
                    return None
                axes[-1].append(Run(stride * (length // taken), taken))
                left += [Run(stride, length // taken)] if taken < length else []
                size //= taken
        return axes


@lru_cache(maxsize=1024)
def _permute(
    order: Rearrangement, shape: tuple[int, ...], perm: tuple[int, ...]
) -> Rearrangement | None:
    if (axes := order.split(shape)) is None:
        return None
    return Rearrangement(_merge([run for at in perm for run in axes[at]]))


def _merge(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.stride * run.size:
            run = Run(run.stride, merged.pop().size * run.size)
        if run.size > 1:
            merged.append(run)
    return tuple(merged)
