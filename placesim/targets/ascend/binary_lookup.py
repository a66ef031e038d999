"""An op of a graph against the kernel configs that cover it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placesim.frontends.cann import matching, names
from placesim.frontends.cann.matching import LookupResult, Signature, TensorPattern
from placesim.ir import Op
from placesim.ir.kernel_catalog import Catalog, OpBinaries, Slot
from placesim.targets.ascend.signatures import is_inexact, is_traced


class Found(NamedTuple):
    """The best answer of an op's configs."""

    config: OpBinaries
    answer: LookupResult
    inputs: tuple[int | None, ...]
    """For each slot, the op's input that fills it."""


class Lookup:
    """The configs of one chip. If none is of that chip, all of them."""

    def __init__(self, catalog: Catalog, socs: Sequence[str]) -> None:
        own = [each for each in catalog if each.soc is None or each.soc in socs]
        self.other_socs = [] if own else sorted({str(each.soc) for each in catalog})
        self.by_stem: dict[str, list[OpBinaries]] = defaultdict(list)
        for config in own or catalog:
            self.by_stem[names.stem(config.op_type)].append(config)

    def configs(self, op: Op) -> list[OpBinaries]:
        """Those of a traced kernel's own type, or of any op that runs a graph's operator."""
        if is_traced(op):
            return [each for each in self._of(names.stem(op.type)) if each.op_type == op.type]
        stems = [names.stem(op.type)] if op.kind == "unknown" else names.stems_of(op.operator)
        return [config for stem in dict.fromkeys(stems) for config in self._of(stem)]

    def find(self, op: Op, inputs: Sequence[str], output: str | None) -> Found:
        """For the op with these dtypes. Formats are left open, as TransData can supply any."""
        found = []
        for config in self.configs(op):
            filled = tuple(_aligned(config, inputs))
            given = tuple(TensorPattern(None if at is None else inputs[at]) for at in filled)
            call = Signature(given, (TensorPattern(output),) if output else ())
            found.append(Found(config, matching.look_up(config, call), filled))
        return min(found, key=lambda each: len(each.answer.differences))

    def _of(self, stem: str) -> list[OpBinaries]:
        return self.by_stem.get(stem, [])


def _aligned(config: OpBinaries, dtypes: Sequence[str]) -> Iterator[int | None]:
    """Inputs fill slots in order, but for those in which CANN passes a setting as integers."""
    at = 0
    for place in range(max(len(variant.inputs) for variant in config.variants)):
        slots: list[Slot] = [
            slot for each in config.variants for slot in each.inputs[place : place + 1] if slot
        ]
        is_setting = place and all(s.dtype in ("int32", "int64") and not s.by_width for s in slots)
        if at >= len(dtypes) or (is_setting and is_inexact(dtypes[at])):
            yield None
            continue
        yield at
        at += 1
        while slots and slots[0].is_list and at < len(dtypes) and dtypes[at] == dtypes[at - 1]:
            at += 1
