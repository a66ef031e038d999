"""Apple silicon under Core ML: the Neural Engine, the GPU and the CPU."""

from collections.abc import Iterator, Mapping, Sequence

from placesim.cost import roofline
from placesim.errors import PlacesimError, unknown_name
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.lowering.kernels import KernelCounters, KernelProgram, Reason, Terms
from placesim.strict_models import validating
from placesim.targets.apple import conversion, lowering, planner, storage, support
from placesim.targets.apple.estimator import Estimator
from placesim.targets.apple.runtime_options import COMPUTE_UNITS, CoreML


class Apple:
    """The `Target` of Apple's chips."""

    whatifs = CoreML

    def __init__(self, profile: Profile) -> None:
        if profile.devices.keys() != set(COMPUTE_UNITS["all"]):
            raise PlacesimError("devices: an Apple profile has exactly ane, gpu and cpu")
        self.profile = profile
        with validating("rules"):
            self.rules = support.Rules.model_validate(profile.rules)
        with validating("estimator"):
            self.estimator = Estimator.model_validate(profile.estimator)

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """The devices of one of Core ML's compute-unit settings."""
        setting = "cpu-and-ne" if compute_units is None else compute_units
        if setting not in COMPUTE_UNITS:
            raise unknown_name("compute units", setting, COMPUTE_UNITS)
        return COMPUTE_UNITS[setting]

    def convert(self, graph: Graph) -> Graph:
        """The graph at the precision that coremltools gives it."""
        return conversion.convert(graph, self.rules.converted_float)

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """Apple's devices keep weights dense and unpadded."""
        return storage.weight_bytes(self.rules, tensor, device)

    def refusal(self, op: Op, device: str) -> Reason | None:
        """Every limit that the op breaks."""
        return support.refusal(self.rules, op, device)

    def recorded_refusal(self, op: Op, device: str) -> Reason:
        """The broken limit, Core ML's own words, or the usual cause for this op."""
        return support.recorded_refusal(self.rules, op, device)

    def vendor_placement(self, graph: Graph, candidates: Sequence[Sequence[str]]) -> list[str]:
        """Core ML's shortest path."""
        return planner.Planner(self.estimator, graph).place(candidates)

    def not_chosen(self, graph: Graph, devices: Sequence[str], run: range, device: str) -> Reason:
        """What the planner would have saved, against what it charges for the detour."""
        return planner.Planner(self.estimator, graph).explain(devices, run, device)

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
        """Fused kernels, with the ANE's intermediates on chip where they fit or tile."""
        return lowering.lower(self.profile, self.rules, graph, choices)

    def least_work(self, graph: Graph, device: str) -> Iterator[KernelCounters | None]:
        """What each op does at least, wherever its neighbours run."""
        return lowering.least_work(self.profile, graph, device)

    def terms(self, device: str, work: KernelCounters) -> Terms:
        """A roofline at the profile's rates."""
        return roofline.terms(self.profile, device, work)
