"""Huawei's Ascend under CANN: cube and vector cores, an AI CPU, and their host."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from placesim.cost import roofline
from placesim.cost.kernel_time import cost
from placesim.formatting import list_names, pluralise
from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.hardware import Profile
from placesim.hardware.loader import with_derived
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.ir.kernel_catalog import Catalog
from placesim.lowering.kernels import KernelCounters, KernelProgram, Reason, Terms
from placesim.schedule import Link
from placesim.strict_models import validating
from placesim.targets.ascend import conversion, counters, knobs
from placesim.targets.ascend.binary_lookup import Lookup
from placesim.targets.ascend.compilation import Compilation
from placesim.targets.ascend.dispatch import Dispatcher
from placesim.targets.ascend.kernel_selection import Call, KernelSequence
from placesim.targets.ascend.lowering import Lowering
from placesim.targets.ascend.rules import AICPU, CUBE, DEVICES, HOST, Rules, chip_of
from placesim.targets.ascend.runtime_options import Cann
from placesim.targets.ascend.signatures import is_traced
from placesim.targets.ascend.space import Space
from placesim.targets.derived import warn_of_replaced
from placesim.targets.fallback import FirstAble


class Ascend(FirstAble):
    """The `Target` of Ascend's chips. One chip is simulated."""

    whatifs = Cann

    def __init__(
        self, profile: Profile, catalog: Catalog = (), warnings: Sequence[str] = ()
    ) -> None:
        with validating("rules"):
            self.rules = Rules.model_validate(profile.rules)
        self.chip = chip_of(profile, self.rules)
        self.profile = self._with_peaks(profile)
        self._replaced = warn_of_replaced(profile, self.profile)
        self.catalog, self.warnings = catalog, warnings
        self.dispatcher = Dispatcher(self.rules, Lookup(catalog, self.rules.socs))
        self._times_ms: dict[tuple[str, KernelCounters], float] = {}

    def with_kernels(self, catalog: Catalog, warnings: Sequence[str]) -> "Ascend":
        """The same chip, on which these configs decide for the ops that they cover."""
        return Ascend(self.profile, catalog, warnings)

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """In the order that CANN tries them, whatever a profile's order is."""
        return tuple(sorted(super().usable_devices(compute_units), key=DEVICES.index))

    def convert(self, graph: Graph) -> Graph:
        """The graph in the dtypes that the chip has."""
        return conversion.convert(graph, self.chip)

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """Without a reader, a weight's format is not known, and its padding is left out."""
        return tensor.stored_bytes

    def refusal(self, op: Op, device: str) -> Reason | None:
        """Either unit of the AI Core gives the reason that keeps an op off both."""
        if device == HOST or (op.recorded and op.recorded.device == device and is_traced(op)):
            return None
        if not (op.inputs or op.outputs):
            is_there = op.recorded is None or op.recorded.device == device
            return None if is_there else Reason("CANN ran it elsewhere")
        route = self.dispatcher.route(op)
        if device == route.device:
            return None
        if device == AICPU:
            is_able = route.device != HOST and self.dispatcher.has_aicpu_kernel(op)
            return None if is_able else Reason(f"the AI CPU has no {op.operator}")
        work = "multiplies matrices" if device == CUBE else "multiplies no matrices"
        return route.why or Reason(f"the {device} unit {'only ' * (device == CUBE)}{work}")

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
        """CANN's kernels, with the Casts and TransData between them."""
        compilation = Compilation(self.chip, self.dispatcher, graph, choices)
        sequences = compilation.sequences()
        done = Lowering(self.profile, compilation).lowered(sequences, self._time_ms)
        notes = tuple(self._notes(compilation, sequences))
        failures = (*conversion.launch_failures(graph, self.chip), *done.failures)
        warnings = (*done.warnings, *self._doubts())
        return replace(done, notes=notes, warnings=warnings, failures=failures)

    def choice_of(self, text: str) -> Choice:
        """From words such as 'base:128x256x64 split:4x6'."""
        return knobs.parse(text)

    def space(
        self, graph: Graph, choices: Mapping[str, Choice], pins: Mapping[str, Choice]
    ) -> Space:
        """Each op's format, and its blocks or tiles."""
        return Space(Compilation(self.chip, self.dispatcher, graph, choices), pins, self._time_ms)

    def terms(self, device: str, work: KernelCounters) -> Terms:
        """Pipes for a kernel on the AI Cores, PCIe for a copy, and a roofline for the CPUs."""
        if isinstance(work, counters.AiCoreCounters):
            return counters.terms(self.chip, self.profile.runtime.kernel_ms.get(device, 0.0), work)
        if isinstance(work, counters.Transfer):
            return counters.transfer_terms(self.rules, work)
        return roofline.terms(self.profile, device, work)

    def bus(self, to_host: bool) -> Link:
        """PCIe, alike in both directions."""
        return Link(self.rules.pcie.latency_ms, self.rules.pcie.gb_per_s * 1e6, "")

    def _time_ms(self, call: Call) -> float:
        key = call.device, call.work
        if key not in self._times_ms:
            self._times_ms[key] = cost(self.profile, *key, self.terms(*key)).duration_ms
        return self._times_ms[key]

    def _notes(
        self, compilation: Compilation, sequences: Sequence[KernelSequence]
    ) -> Iterator[str]:
        tasks, rules = compilation.tasks, self.rules
        if self.catalog:
            covered = [task for task in tasks if self.dispatcher.lookup.configs(task.group.head)]
            kernels = f" ({list_names(task.order.signature.kernel for task in covered)})" * bool(
                covered
            )
            yield (
                f"The kernel configs cover {len(covered):,} of {pluralise(len(tasks), 'op')}"
                f"{kernels}. The profile's rules decide for any others."
            )
        if all(task.order.signature.is_traced for task in tasks):
            return
        if rules.mode == "eager":
            yield (
                f"It runs eagerly (rules.mode): each op converts its own tensors, and the host "
                f"takes {rules.eager_launch_ms * 1e3:.3g} us to launch a kernel."
            )
            return
        agreed = sum(
            bool(each.form.layout and not each.constant and not calls)
            for sequence in sequences
            for each, calls in zip(sequence.main.signature.inputs, sequence.before, strict=True)
        )
        cancelled = f" {pluralise(agreed, 'pair')} of TransData cancel, as neighbours agree."
        yield (
            "It is compiled as one graph; --set rules.mode=eager runs it op by op."
            + cancelled * bool(agreed and compilation.graph.structure == "dag")
        )

    def _doubts(self) -> Iterator[str]:
        yield from self._replaced
        yield from (f"--kernels: {each}" for each in self.warnings)
        if others := self.dispatcher.lookup.other_socs:
            yield (
                f"The kernel configs are for {', '.join(others)}, and {self.profile.name} uses "
                f"those for {' or '.join(self.rules.socs)}. They decide all the same."
            )

    def _with_peaks(self, profile: Profile) -> Profile:
        rules = self.rules
        macs = rules.cube_cores * FRACTAL_ROWS**2 * rules.cube_depth["fp16"]
        lanes = rules.vector_cores * rules.bytes_per_cycle.vector / 2
        cause = "the counts of cores and rules.clock_ghz"
        return with_derived(
            profile,
            {
                "devices.cube.matrix_tflops": (2 * macs * rules.clock_ghz / 1e3, cause),
                "devices.vector.matrix_tflops": (2 * lanes * rules.clock_ghz / 1e3, cause),
                "devices.vector.bandwidth_gb_per_s": (
                    self.chip.hbm_gb_per_s,
                    "devices.cube.bandwidth_gb_per_s",
                ),
            },
        )
