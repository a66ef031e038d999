"""A chip as a request sets it up: a target with the user's figures, configs and precision."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from placesim import frontends
from placesim.cost.timing import CostModel
from placesim.errors import PlacesimError, located, unknown_name
from placesim.hardware import Profile, load_profile
from placesim.hardware.loader import keys_of, stock_profile, with_overrides
from placesim.hardware.schema import BORROWED
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.kernel_catalog import Catalog
from placesim.lowering import porting
from placesim.lowering.target import Target
from placesim.passes.pins import match_ops
from placesim.passes.precision import Precision, is_precision_key, list_op_precisions, with_kv_cache
from placesim.targets import route_target, target_of


@dataclass(frozen=True)
class Setup:
    """A target with the settings behind it.

    `overrides` are as the user gave them, and `precision` is in the chip's own types.
    """

    target: Target
    hw: str | Path
    overrides: Mapping[str, Any]
    precision: Precision
    kernels: Catalog = ()
    is_reference: bool = False
    """It stands for the chip on which a file's timings were taken."""

    @property
    def profile(self) -> Profile:
        """The target's profile."""
        return self.target.profile

    @cached_property
    def cost_model(self) -> CostModel:
        """The target's kernel times."""
        return CostModel(self.target)

    @cached_property
    def op_precisions(self) -> list[tuple[str, str, Precision]]:
        """Each setting for some ops: its key, its pattern, and its precision on this chip."""
        own = self.target.options.own
        settings = list_op_precisions(self.overrides)
        return [(key, pattern, own(asked)) for key, pattern, asked in settings]

    @cached_property
    def lowering_key(self) -> Hashable:
        """A key that is equal for setups that differ only in rates, and so lower a graph alike."""
        is_rate = self.target.options.is_rate
        figures = {key: value for key, value in self.overrides.items() if not is_rate(key)}
        return str(self.hw), self.is_reference, repr(figures), repr(self.kernels)

    @cached_property
    def stock(self) -> Setup:
        """The chip that a file's timings are of: no figure is changed, by --set or by a profile.

        It has the user's fit, which describes the same chip better and does not change it.
        """
        profile = stock_profile(self.hw).model_copy(update={"fit": self.profile.fit})
        return Setup(target_of(profile), self.hw, {}, Precision(), is_reference=True)

    @property
    def is_stock(self) -> bool:
        """Whether a model runs here just as it does on the stock chip."""
        is_changed = any(self.precision) or self.op_precisions or self.kernels
        return not is_changed and _behaviour(self.profile) == _behaviour(self.stock.profile)

    def for_graph(self, graph: Graph) -> Setup:
        """Return the chip under the software that a graph goes by."""
        target = route_target(self.target, graph)
        return self if target is self.target else replace(self, target=target)

    def port(self, graph: Graph) -> Graph:
        """Return the graph as this chip is to run it, at the user's precision."""
        graph = porting.port(graph, self.target)
        if not (any(self.precision) or self.op_precisions):
            return graph
        if not graph.has_shapes:
            raise PlacesimError(f"another precision needs shapes. {graph.shapes_from}")
        options = self.target.options
        graph = options.at_precision(graph, self.precision)
        for key, pattern, wanted in self.op_precisions:
            ops = set(match_ops(graph, pattern, flag=f"--set {key.partition(':')[0]} for"))
            with located(f"--set {key}"):
                graph = options.ops_at_precision(graph, wanted, ops)
        return with_kv_cache(graph, dtype) if (dtype := self.precision.kv_cache) else graph

    def diagnose(self) -> Iterator[Diagnostic]:
        """Yield what was borrowed or changed, and what was asked for in vain."""
        asked, profile = Precision.of(self.overrides), self.profile
        if lender := profile.sources.get(BORROWED):
            yield warning(
                "platform.borrowed",
                chip=profile.name,
                lender=lender,
                figures=profile.list_borrowed(),
                has_fit=bool(profile.fitted(profile.runtime.accelerator)),
            )
        if figures := {k: v for k, v in self.overrides.items() if not is_precision_key(k)}:
            yield note("profile_changed", figures=figures)
        if any(self.precision):
            remarks = list(self.target.options.remarks(self.precision))
            yield note("precision_changed", asked=asked, used=self.precision, remarks=remarks)
        if used := {
            key: "".join(filter(None, own)) for key, _, own in self.op_precisions if any(own)
        }:
            yield note("op_precisions", used=used)
        in_vain = {key.partition(":")[0] for key, _, own in self.op_precisions if not any(own)}
        for key in ("fidelity", "sparsity"):
            if key in in_vain or (getattr(asked, key) and not getattr(self.precision, key)):
                yield warning(f"no_{key}", chip=self.profile.name)


def set_up(
    hw: str | Path, overrides: Mapping[str, Any], kernels: str | Path | Catalog | None
) -> Setup:
    """Load and check everything but the model. `kernels` are configs, or the path of some."""
    shipped = load_profile(hw)
    check_keys(shipped, overrides)
    figures = {key: value for key, value in overrides.items() if not is_precision_key(key)}
    target = _make_target(hw, shipped, figures)
    precision = target.options.own(Precision.of(overrides))
    if implied := target.options.figures(precision):
        target = _make_target(hw, shipped, {**figures, **implied})
    target, catalog = _add_kernel_configs(target, kernels)
    return Setup(target, hw, overrides, precision, catalog)


def _make_target(hw: str | Path, profile: Profile, figures: Mapping[str, Any]) -> Target:
    profile = with_overrides(profile, figures) if figures else profile
    with located(f"{hw} with --set" if figures else str(hw)):
        return target_of(profile)


def _add_kernel_configs(
    target: Target, source: str | Path | Catalog | None
) -> tuple[Target, Catalog]:
    """Return the target on which the configs of a file, a folder or a plan decide, and those."""
    if source is None or source == ():
        return target, ()
    if isinstance(source, tuple):
        return target.with_kernels(source, ()), source
    target.with_kernels((), ())  # A chip that takes no configs says so before they are read.
    graph = frontends.read(source, {})
    if not graph.catalog:
        raise PlacesimError(f"--kernels {frontends.describe(source)}: this is no kernel config")
    return target.with_kernels(graph.catalog, graph.warnings), graph.catalog


def check_keys(profile: Profile, overrides: Mapping[str, Any]) -> None:
    """Refuse a key that is neither a figure nor a precision."""
    for key in overrides:
        if key in profile.figures or is_precision_key(key):
            continue
        if key not in (known := [*Precision._fields, *keys_of(profile)]):
            raise PlacesimError(f"--set: {unknown_name('key', key, known)}")


def _behaviour(profile: Profile) -> dict[str, Any]:
    """Return the figures that decide how a model runs, without those that only judge a result."""
    return {
        key: figure.value
        for key, figure in profile.figures.items()
        if not (key.startswith(("uncertainty.", "estimator.", "llm.")) or key.endswith(".headroom"))
    }
