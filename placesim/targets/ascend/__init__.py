"""Huawei's Ascend under CANN: cube and vector cores, an AI CPU, and their host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from placesim.frontends.cann.layouts import FRACTAL_ROWS, ND, NZ
from placesim.hardware import Profile
from placesim.hardware.loader import with_derived
from placesim.hardware.schema import FusionMode
from placesim.ir import Graph, Op
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.kernel_catalog import Catalog
from placesim.ir.repeats import Repeat, refold, unroll
from placesim.lowering.counters import KernelCounters, Terms
from placesim.lowering.knobs import KernelConfig
from placesim.lowering.program import KernelProgram, Node
from placesim.lowering.target import Reason
from placesim.lowering.tunable import Setting, StoredTensor, TunableTarget
from placesim.memory.plans import MemoryPlan
from placesim.passes.broadcasts import copy_broadcasts
from placesim.passes.fusion import FusionGroup
from placesim.passes.splicing import Rewrite
from placesim.schedule import Link
from placesim.strict_models import validating
from placesim.targets.ascend import (
    collectives,
    cpu_kernels,
    dtypes,
    fused_layers,
    fusions,
    graph_passes,
    masked_scatter,
    memory_plan,
    tuning,
    views,
)
from placesim.targets.ascend.binary_lookup import Lookup
from placesim.targets.ascend.counters import AiCoreCounters, Transfer, time_pipes, time_transfer
from placesim.targets.ascend.dispatch import Dispatcher
from placesim.targets.ascend.group_signatures import describe_groups
from placesim.targets.ascend.kernel_selection import (
    CannSequence,
    GroupSignature,
    list_launches,
    select_kernels,
)
from placesim.targets.ascend.knobs import KNOBS
from placesim.targets.ascend.rewrite_advice import USE_INDEX_COPY
from placesim.targets.ascend.rules import (
    AICPU,
    BUFFERS,
    CUBE,
    DEVICES,
    HOST,
    L1,
    UB,
    VECTOR,
    Rules,
    build_chip,
)
from placesim.targets.ascend.runtime_options import CannOptions
from placesim.targets.ascend.signatures import is_packed_weight, is_traced
from placesim.targets.derived import warn_of_replaced

_WRONG_UNIT = {
    CUBE: Reason("the cube unit only multiplies matrices"),
    VECTOR: Reason("the vector unit multiplies no matrices"),
}


class Ascend(TunableTarget):
    """This target simulates one chip. No tensor stays in a core's buffers between kernels."""

    options_type = CannOptions
    decompositions: Sequence[Rewrite] = graph_passes.DECOMPOSITIONS
    rewrites: Sequence[Rewrite] = graph_passes.REWRITES
    knobs = KNOBS
    config_api = "Ascend C tilings"
    on_chip_memories = BUFFERS

    def __init__(
        self, profile: Profile, catalog: Catalog = (), warnings: Sequence[str] = ()
    ) -> None:
        with validating("rules"):
            self.rules = Rules.model_validate(profile.rules)
        self._is_eager = self.rules.mode == "eager"
        self._layer_patterns = fused_layers.get_patterns(self.rules)
        self.chip = self._linear_chip = build_chip(profile, self.rules)
        if self._layer_patterns and self.rules.layers_pack_weights:
            packed = self.rules.model_copy(update={"weight_format": NZ, "matmul_format": ND})
            self._linear_chip = replace(self.chip, rules=packed)
        self.profile = self._derive_peaks(profile)
        self._replaced = warn_of_replaced(profile, self.profile)
        self._catalog, self._catalog_warnings = catalog, warnings
        self._dispatcher = Dispatcher(self.rules, Lookup(catalog, self.rules.socs))
        if self._is_eager:
            name = "vllm-ascend" if self._layer_patterns else self.rules.eager_name
            runtime = self.profile.runtime.model_copy(update={"name": name})
            self.profile = self.profile.model_copy(update={"runtime": runtime})
        self.fusions = fusions.list_fusions(self._dispatcher)

    @property
    def fusions_key(self) -> str:
        """The key of the table of fusions for the profile's mode."""
        return "rules.eager_fusions" if self._is_eager else super().fusions_key

    @property
    def fusion_modes(self) -> Mapping[str, FusionMode]:
        """What the graph compiler does with each pattern, or else what eager PyTorch does."""
        if not self._is_eager:
            return super().fusion_modes
        return {**self.rules.eager_fusions, **dict.fromkeys(self._layer_patterns, "fused")}

    def with_kernels(self, catalog: Catalog, warnings: Sequence[str]) -> Self:
        """Return the same chip, on which these configs decide for the ops that they cover."""
        return type(self)(self.profile, catalog, warnings)

    def list_rewrites(self, graph: Graph) -> Iterator[Rewrite]:
        """Yield the rewrites. One that only vllm-ascend's layers do is limited to their kernels."""
        modes = self.rules.eager_fusions
        for each in self.rewrites:
            is_limited = each.name in self._layer_patterns and modes.get(each.name) != "fused"
            yield from fused_layers.limit_to_layers(each) if is_limited else (each,)

    def legalise(self, graph: Graph) -> Graph:
        """Return the graph in the chip's kernels. Only a compiled one loses types that it lacks."""
        chip = self.chip
        if graph.has_edges and not graph.recording:
            graph = masked_scatter.mark_masked_scatters(copy_broadcasts(graph))
            if self.fusion_modes.get("recurrent_cell") == "fused":
                graph = graph_passes.fuse_gates(graph)
            if self._layer_patterns:
                graph = fused_layers.fuse_layers(graph)
            for norm in ("layer_norm", "rms_norm"):
                if self.fusion_modes.get(f"add_{norm}") == "fused":
                    graph = fused_layers.add_residuals(graph, norm)
        if self._is_eager and not graph.recording:
            graph = views.copy_views(graph)
            chip = replace(chip, rules=self.rules.model_copy(update={"lacking_dtypes": []}))
        return dtypes.legalise(collectives.size_groups(graph, chip), chip)

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """Return the devices in the order in which CANN tries them, whatever the profile's is."""
        return tuple(sorted(super().usable_devices(compute_units), key=DEVICES.index))

    def unsupported(self, op: Op, device: str) -> Reason | None:
        """Return why an op is not on a device. Both units give what keeps it off the AI Cores."""
        if device == HOST or (op.recorded and op.recorded.device == device and is_traced(op)):
            return None
        if not (op.inputs or op.outputs):
            is_there = op.recorded is None or op.recorded.device == device
            return None if is_there else Reason("CANN ran it elsewhere")
        route = self._dispatcher.route(op)
        if device == route.device:
            return None
        if device == AICPU:
            is_open = route.device != HOST and not route.miss
            is_able = is_open and self._dispatcher.has_aicpu_kernel(op)
            return None if is_able else Reason(f"the AI CPU has no {op.operator}")
        return route.why or _WRONG_UNIT[device]

    def fuse(self, graph: Graph, devices: Sequence[str]) -> list[FusionGroup]:
        """Return the fusion groups, in which the cube and the vector unit work together."""
        return fusions.fuse(graph, devices, self.enabled_fusions)

    def describe(
        self, graph: Graph, groups: Sequence[FusionGroup], repeats: Sequence[Repeat]
    ) -> Iterator[Node]:
        """Yield each group with its signature, which says how much of its inputs L2 still holds."""
        return describe_groups(self.rules, self._dispatcher, graph, groups, repeats)

    def select(
        self, signature: GroupSignature, layouts: Sequence[Any], config: KernelConfig[str]
    ) -> CannSequence:
        """Return a group's kernel, with the Casts, TransData and copies round it."""
        is_packed = fused_layers.has_narrow_weights(signature.op)
        sequence = select_kernels(
            self._linear_chip if is_packed else self.chip, signature, layouts, config
        )
        main = sequence.main
        main.counters = masked_scatter.add_mask_walk(self.rules, main.op, main.counters)
        return sequence

    def plan_memory(self, program: KernelProgram) -> MemoryPlan:
        """Return the use of a core's buffers, with each overflow and launch error."""
        return memory_plan.plan_memory(self.profile, self.chip, program)

    def diagnose(self, program: KernelProgram) -> Iterator[Diagnostic]:
        """Yield what the kernel configs cover, how kernels are launched, and what was not used."""
        lookup, nodes = self._dispatcher.lookup, program.nodes
        if self._catalog:
            covered = Counter[str]()
            for node in nodes:
                if lookup.find_configs(node.group.head):
                    covered[node.signature.op.kernel] += node.group.count
            total = sum(node.group.count for node in nodes)
            yield note("ascend.configs_cover", kernels=covered, total=total)
        if not all(node.signature.op.is_traced for node in nodes):
            if self._is_eager:
                yield note("ascend.eager", launch_ms=self.rules.eager_launch_ms)
                if self._layer_patterns and any(map(fused_layers.is_in_layers, program.graph.ops)):
                    yield note("ascend.fused_layers", patterns=self._layer_patterns)
            else:
                yield note("ascend.graph_mode", cancelled=_count_cancelled_transdata(program))
            if count := _count_weights_by_rows(program):
                yield note("ascend.weight_order", count=count)
        if masked := [
            node.group.head.name
            for node, sequence in program.steps
            if masked_scatter.walks_mask(sequence.main.op, sequence.main.counters)
        ]:
            yield note("ascend.masked_scatter", masked, fix=USE_INDEX_COPY)
        yield from collectives.diagnose(program)
        yield from self._replaced
        yield from (warning("ascend.config_warning", text=each) for each in self._catalog_warnings)
        if lookup.other_socs:
            chip, socs = self.profile.name, self.rules.socs
            yield warning("ascend.other_socs", given=lookup.other_socs, chip=chip, socs=socs)

    def terms(self, device: str, counters: KernelCounters) -> Terms:
        """Return the terms of a kernel on the AI Cores, the AI CPU, a link or the host."""
        if isinstance(counters, AiCoreCounters):
            return time_pipes(self.chip, self.profile.runtime.kernel_ms.get(device, 0.0), counters)
        if isinstance(counters, collectives.LinkCounters):
            return collectives.time_links(self.chip, counters)
        if isinstance(counters, cpu_kernels.AiCpuCounters):
            return cpu_kernels.time_aicpu(self.profile, self.rules, counters)
        if isinstance(counters, Transfer):
            return time_transfer(self.rules, counters)
        return super().terms(device, counters)

    def launch_gaps_ms(
        self, program: KernelProgram, durations_ms: Sequence[float]
    ) -> Sequence[float]:
        """Return the waits. Run eagerly, the device waits whenever the host has fallen behind."""
        if not (self._is_eager and program.nodes):
            return super().launch_gaps_ms(program, durations_ms)
        launch_ms, ahead_ms, gaps_ms = self.rules.eager_launch_ms, 0.0, list[float]()
        timed = list(zip(list_launches(program), durations_ms, strict=True))
        # The host's lead builds up from instance to instance, so each one is followed.
        for launch, duration_ms in unroll(timed, program.repeats):
            gaps_ms.append(max(launch_ms - ahead_ms, launch.gap_ms) if launch.is_queued else 0.0)
            if launch.is_queued:
                ahead_ms += gaps_ms[-1] + duration_ms - launch_ms
            elif launch.device == HOST:
                ahead_ms = 0.0
        return refold(gaps_ms, program.repeats)

    def host_link(self, to_host: bool) -> Link:
        """Return PCIe, which is alike in both directions."""
        return Link(self.rules.pcie.latency_ms, self.rules.pcie.gb_per_s * 1e6, "")

    @property
    def on_chip_capacity_bytes(self) -> int:
        """Return the size of a core's largest buffer."""
        return max(self.chip.buffer_bytes.values())

    def default_layouts(self, signature: GroupSignature) -> Sequence[Hashable]:
        """Return the formats that the graph gives a group's outputs."""
        return [each.format for each in signature.op.outputs]

    def candidates(
        self,
        signature: GroupSignature,
        layouts: Sequence[Any],
        saved: KernelConfig[str],
        pin: KernelConfig[str],
        is_movable: bool,
    ) -> Iterable[KernelConfig[str]]:
        """Return the formats and tilings next to the saved config. A pinned op has no others."""
        if pin.is_set:
            return ()
        return tuning.list_candidates(self.chip, self.select(signature, layouts, saved))

    def on_chip_bytes(self, sequence: CannSequence) -> tuple[int, tuple[int, ...]]:
        """Return what the main kernel takes of L1 or UB. Its outputs keep none of it."""
        sizes = sequence.main.buffer_bytes
        return sizes.get(L1) or sizes.get(UB, 0), (0,) * len(sequence.results)

    def is_launchable(self, sequence: CannSequence) -> bool:
        """Return whether the main kernel's tiling fits every buffer."""
        return not memory_plan.list_overflows(self.chip, sequence.main)

    def setting(self, sequence: CannSequence) -> Setting:
        """Return a sequence as the words of a pin, and as an Ascend C tiling."""
        return tuning.describe_setting(sequence)

    def stored_tensors(self, program: KernelProgram) -> Iterator[StoredTensor]:
        """Yield each tensor as its writer leaves it, and a weight as its first reader takes it."""
        yield from tuning.list_stored_tensors(self.profile, program)

    def _derive_peaks(self, profile: Profile) -> Profile:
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


def _count_weights_by_rows(program: KernelProgram) -> int:
    """Return how many matmuls read weights that are stored as [K, N] in ND."""
    return sum(
        count
        for sequence, count in program.count_sequences().items()
        if (op := sequence.main.op).operator == "matmul" and not op.get_count("transpose_y")
        for weight in op.inputs[1:2]
        if weight.is_constant and not (weight.format.layout or is_packed_weight(weight))
    )


def _count_cancelled_transdata(program: KernelProgram) -> int:
    """Return how often a kernel reads an activation in the format that its writer left it in."""
    if not program.graph.has_edges:
        return 0
    return sum(
        count
        for sequence, count in program.count_sequences().items()
        for slot, operand in zip(sequence.main.reads, sequence.main.op.inputs, strict=True)
        if slot < sequence.input_count and operand.format.layout and not operand.is_constant
    )
