"""The chip under a graph of vllm-ascend's own kernels, which nothing converts or fuses again."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from placesim.errors import PlacesimError
from placesim.hardware import Profile
from placesim.hardware.schema import FusionMode
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic
from placesim.ir.kernel_catalog import Catalog
from placesim.lowering.knobs import KernelConfig
from placesim.lowering.program import KernelProgram
from placesim.lowering.runtime_options import Lever
from placesim.passes.precision import Precision, weight_of
from placesim.strict_models import validating
from placesim.targets.ascend import Ascend
from placesim.targets.ascend.kernel_selection import CannSequence, GroupSignature
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.runtime_options import CannOptions

# A captured graph replays the kernels of eager mode, and the stack counts the host's launches.
_QUEUED = {"mode": "eager", "fused_layers": True, "eager_launch_ms": 0.0}
_MOST_SEQUENCES = 4096
_NOTES_OF_LAUNCHES = ("ascend.eager", "ascend.fused_layers", "ascend.weight_order")


class ServingOptions(CannOptions):
    """The stack builds each matmul in the user's precision, so a setting is only checked here."""

    def own(self, asked: Precision) -> Precision:
        """Return a precision in the chip's own types. int8 inputs go with int4 weights too."""
        if (asked.activations or "").lower() != "int8":
            return super().own(asked)
        own = super().own(asked._replace(activations=None))
        return own._replace(activations="int8") if own.weights == "int4" else super().own(asked)

    def at_precision(self, graph: Graph, wanted: Precision) -> Graph:
        """Return the graph as it is."""
        return graph

    def ops_at_precision(self, graph: Graph, wanted: Precision, ops: Collection[str]) -> Graph:
        """Return the graph as it is, or raise if the ops are none that a checkpoint quantises."""
        if not any(weight_of(op, is_alone=False) for op in graph.ops if op.name in ops):
            raise PlacesimError("none of the ops that it matches is a matmul with weights")
        return graph

    def remarks(self, wanted: Precision) -> Iterator[Diagnostic]:
        """Yield nothing, as the kernels' names show their types."""
        return iter(())

    def dispatch_of(self, graph: Graph, devices: tuple[str, ...]) -> str:
        """Say that the host's time is not in the run."""
        return "kernels only"

    def levers(self, graph: Graph, devices: tuple[str, ...]) -> Iterator[Lever]:
        """Yield nothing, as `llm` has the advice for a language model."""
        return iter(())

    def usual(self, graph: Graph) -> Mapping[str, Any]:
        """Return no settings, as the graph is at the stack's usual precision."""
        return {}


@dataclass(frozen=True)
class _Selector:
    """A target's selection of kernels, which equals that of any target with the same figures."""

    figures: str
    select: Callable[..., CannSequence] = field(compare=False)


@lru_cache(_MOST_SEQUENCES)
def _select(selector: _Selector, *arguments: Hashable) -> CannSequence:
    """Select a group's kernels. The steps of a search share most of theirs, at any precision."""
    return selector.select(*arguments)


class ServingAscend(Ascend):
    """A chip whose ops are each one of aclnn's or Triton's kernels, queued ahead of the device."""

    options_type = ServingOptions
    decompositions = rewrites = ()

    def __init__(
        self, profile: Profile, catalog: Catalog = (), warnings: Sequence[str] = ()
    ) -> None:
        with validating("rules"):
            Rules.model_validate(profile.rules)
        queued = profile.model_copy(update={"rules": profile.rules | _QUEUED})
        super().__init__(queued, catalog, warnings)
        self._selector = _Selector(repr(self.chip), super().select)

    @property
    def fusion_modes(self) -> Mapping[str, FusionMode]:
        """No pattern is fused."""
        return {}

    def legalise(self, graph: Graph) -> Graph:
        """Return the graph as it is."""
        return graph

    def select(
        self, signature: GroupSignature, layouts: Sequence[Any], config: KernelConfig[str]
    ) -> CannSequence:
        """Return a group's kernels, which are selected once for all graphs."""
        return _select(self._selector, signature, tuple(layouts), config)

    def diagnose(self, program: KernelProgram) -> Iterator[Diagnostic]:
        """Yield the chip's diagnostics, but for those on how a framework's graph is launched."""
        return (each for each in super().diagnose(program) if each.code not in _NOTES_OF_LAUNCHES)
