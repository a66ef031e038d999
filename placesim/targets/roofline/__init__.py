"""Any chip that its rates describe: a CPU, or a make that placesim has no family for."""

from collections.abc import Mapping
from dataclasses import replace

from placesim.cost import roofline
from placesim.errors import PlacesimError
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import noted, rewritten, without_idle_cast
from placesim.lowering.kernels import KernelCounters, KernelProgram, Reason, Terms
from placesim.strict_models import validating
from placesim.targets.fallback import FirstAble
from placesim.targets.roofline import lowering
from placesim.targets.roofline.rules import Rules


class Roofline(FirstAble):
    """The `Target` whose runtime puts each op on the first device that supports it."""

    def __init__(self, profile: Profile) -> None:
        if profile.estimator:
            raise PlacesimError("estimator: a roofline profile has none")
        self.profile = profile
        with validating("rules"):
            self.rules = Rules.model_validate(profile.rules)

    def convert(self, graph: Graph) -> Graph:
        """The graph in the profile's float type, if it names one."""
        target = self.rules.converted_float
        tensors = (*graph.tensors.values(), *graph.parameters)
        others = {each.dtype for each in tensors if is_float(each.dtype)} - {target}
        if target is None or not others:
            return graph
        graph = rewritten(
            graph,
            lambda tensor, _: replace(tensor, dtype=target) if tensor.dtype in others else tensor,
            without_idle_cast,
        )
        note = f"{', '.join(sorted(others))} is simulated as {target} (rules.converted_float)."
        return noted(graph, note)

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """Weights stay as they are stored."""
        return tensor.stored_bytes

    def refusal(self, op: Op, device: str) -> Reason | None:
        """The accelerator lacks the operators and kinds that the profile lists."""
        runtime, lacking = self.profile.runtime, self.rules.unsupported_ops
        if device == runtime.accelerator != runtime.fallback and (
            op.operator in lacking or op.kind in lacking
        ):
            return Reason(f"the profile says that the {device} has no {op.operator}")
        return None

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
        """Fused kernels, with reorders around those that work on blocks of channels."""
        return lowering.lower(self.profile, self.rules, graph, choices)

    def terms(self, device: str, work: KernelCounters) -> Terms:
        """A roofline at the profile's rates."""
        return roofline.terms(self.profile, device, work)
