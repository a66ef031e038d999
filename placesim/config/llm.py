"""The chips, the split and the stack on which a language model is run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from placesim.config.setup import check_keys
from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.frontends.llm import sharding
from placesim.frontends.llm.steps import build_stage, describe_source
from placesim.hardware import Profile, load_profile
from placesim.hardware.loader import (
    hardware_name,
    is_built_in,
    is_system,
    profile_names,
    with_overrides,
)
from placesim.hardware.system import load_system, narrow_overrides
from placesim.ir import Graph
from placesim.ir.decoder import Decoder, LlmSource, Split
from placesim.lowering.llm_stack import LlmStack
from placesim.on_demand import evolve
from placesim.passes.precision import is_precision_key
from placesim.targets import find_llm_stack


@dataclass(frozen=True)
class Chips:
    """Equal chips, as `--hw` names them."""

    chip: str | Path
    """The profile of one."""
    limit: int | None
    """How many a system has. A chip's own name stands for as many as a split needs."""
    name: str
    overrides: Mapping[str, Any]
    """The user's settings, as those of one chip."""

    @classmethod
    def of(cls, hw: str | Path, overrides: Mapping[str, Any]) -> "Chips":
        """Return one chip, or the accelerators of a system, which are its first member."""
        if not is_system(hw):
            return cls(
                name if is_built_in(name := hardware_name(hw)) else hw, None, name, overrides
            )
        member, own = narrow_overrides(hw, overrides)
        return cls(member.profile, member.count, hardware_name(hw), own)

    @cached_property
    def profile(self) -> Profile:
        """The profile of one chip, with the user's figures."""
        check_keys(shipped := load_profile(self.chip), self.overrides)
        figures = {k: v for k, v in self.overrides.items() if not is_precision_key(k)}
        return with_overrides(shipped, figures) if figures else shipped

    def with_settings(self, settings: Mapping[str, Any]) -> "Chips":
        """Return the same chips with further values of `--set`."""
        return replace(self, overrides={**self.overrides, **settings})

    def choose_split(self, tp: int | None, pp: int | None, ep: int | None) -> Split:
        """Return a split whose `tp` is by default all the chips that a stage can have."""
        pp, ep = 1 if pp is None else pp, 1 if ep is None else ep
        sharding.check_degrees(Split(1 if tp is None else tp, pp, ep))
        return Split(tp or (max(self.limit // pp, 1) if self.limit else ep), pp, ep)

    def name_split(self, split: Split) -> str:
        """Return the name of the hardware that a split runs on. Too many chips raise."""
        if self.limit is not None and split.chips > self.limit:
            raise PlacesimError(
                f"{sharding.format_split(split)} needs {pluralise(split.chips, 'chip')}, and "
                f"{self.name} has {self.limit}"
            )
        if self.limit is not None:
            return self.name
        if split.chips == 1:
            return self.profile.name
        if (chip := self.profile.chip) in profile_names():
            _check_built_in(f"{chip}-x{split.chips}")
        return f"{self.profile.name}-x{split.chips}"


@cache
def _check_built_in(system: str) -> None:
    load_system(system)


def make_stack(chips: Chips, decoder: Decoder, split: Split) -> LlmStack:
    """Return the stack of a chip's vendor for a model. A split that it cannot make raises."""
    stack = find_llm_stack(chips.profile)(chips.profile, decoder, split, chips.overrides)
    sharding.check_split(decoder, split, stack.explain_impossible)
    return stack


def build_served(stack: LlmStack, source: LlmSource) -> Graph:
    """Return the graph that a stack runs for one step of one stage."""
    graph = build_stage(stack.rank, source.step, source.stage, lambda _, at: stack.make_builder(at))
    served = f"It is the graph that {stack.name} runs, without the host's share of a step."
    return evolve(graph, notes=(*describe_source(source), *source.notes, served))
