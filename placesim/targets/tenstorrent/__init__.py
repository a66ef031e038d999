"""Tenstorrent's Wormhole and Blackhole under TT-NN: a grid of Tensix cores, and their host."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Self

from placesim.errors import PlacesimError
from placesim.hardware import Profile, load_profile, profile_names
from placesim.hardware.loader import with_derived
from placesim.hardware.schema import FusionMode
from placesim.ir import Graph, Op, Tensor
from placesim.ir.diagnostics import Diagnostic, note
from placesim.ir.repeats import Repeat
from placesim.lowering.counters import KernelCounters, Terms
from placesim.lowering.driver import Lowering
from placesim.lowering.program import KernelProgram, Node
from placesim.lowering.search_space import TilingSpace
from placesim.lowering.target import Reason
from placesim.lowering.tunable import Setting, StoredTensor, TunableTarget
from placesim.memory.plans import Failure, MemoryPlan
from placesim.passes.collective_groups import size_groups
from placesim.passes.fusion import FusionGroup, fuse
from placesim.passes.splicing import Rewrite
from placesim.schedule import Link
from placesim.strict_models import validating
from placesim.targets.derived import warn_of_replaced
from placesim.targets.tenstorrent import layout_audit, signatures, storage, written_calls
from placesim.targets.tenstorrent.calls import ttnn_arguments
from placesim.targets.tenstorrent.counters import (
    TensixCounters,
    Transfer,
    time_kernel,
    time_transfer,
)
from placesim.targets.tenstorrent.kernels.collectives import diagnose_collectives
from placesim.targets.tenstorrent.knobs import TtnnConfig, TtnnKnobs, keep_dtype
from placesim.targets.tenstorrent.memory import remedies
from placesim.targets.tenstorrent.memory.allocator import L1_SMALL
from placesim.targets.tenstorrent.memory.memory_replay import MemoryReplay
from placesim.targets.tenstorrent.optimizer import Optimizer
from placesim.targets.tenstorrent.passes import dtypes, graph_passes
from placesim.targets.tenstorrent.passes.decompositions import DECOMPOSITIONS
from placesim.targets.tenstorrent.rules import (
    BY_TT_MLIR,
    HOST,
    PLAIN,
    TENSIX,
    TUNED,
    Grid,
    Rules,
    format_grid,
    parse_grid,
    set_up_chip,
)
from placesim.targets.tenstorrent.runtime_options import Ttnn
from placesim.targets.tenstorrent.selection import kernel_selection
from placesim.targets.tenstorrent.selection.candidates import list_candidates
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import L1, TILE, TensorSpec

_PEAK = f"devices.{TENSIX}.matrix_tflops"


class Tenstorrent(TunableTarget):
    """One chip of a Tenstorrent board, and its host."""

    options_type = Ttnn
    decompositions = DECOMPOSITIONS
    config_api = "ttnn arguments"
    on_chip_memories = (L1, L1_SMALL)
    keeps_tensors_on_chip = True
    code_changes = graph_passes.CODE_CHANGES

    def __init__(self, profile: Profile) -> None:
        if profile.devices.keys() != {TENSIX, HOST} or profile.estimator or profile.links:
            raise PlacesimError(
                f"devices: a Tenstorrent profile has {TENSIX} and {HOST}, and no links or estimator"
            )
        with validating("rules"):
            self.rules = Rules.model_validate(profile.rules)
        # Until a graph's file has had its say, the grid may be as large as the board allows.
        self.knobs = TtnnKnobs(self.rules.most_cores)
        self.profile = self._derive_peak(profile)
        is_fidelity_set = self._is_set_by_user("rules.matmul_fidelity")
        self.chip = self._profile_chip = set_up_chip(profile, self.rules, is_fidelity_set)
        self._replaced = warn_of_replaced(profile, self.profile)
        self.rewrites, self.fusions = graph_passes.list_passes(self.chip)
        if name := graph_passes.PORT_NAMES.get(self.rules.lowering):
            runtime = self.profile.runtime.model_copy(update={"name": name})
            self.profile = self.profile.model_copy(update={"runtime": runtime})

    @cached_property
    def fusion_modes(self) -> Mapping[str, FusionMode]:
        """What the lowering does with each pattern. An entry that the user set holds for all."""
        tables = {PLAIN: self.rules.plain_fusions, TUNED: self.rules.tuned_fusions}
        differences = tables.get(self.rules.lowering, {}).items()
        modes = dict(self.profile.runtime.fusions)
        return modes | {
            name: mode
            for name, mode in differences
            if name not in modes or not self._is_set_by_user(f"{self.fusions_key}.{name}")
        }

    def list_rewrites(self, graph: Graph) -> Iterable[Rewrite]:
        return () if written_calls.is_written(graph) else self.rewrites

    def legalise(self, graph: Graph) -> Graph:
        return size_groups(dtypes.legalise(graph, self.rules), self.rules.group_size)

    def unsupported(self, op: Op, device: str) -> Reason | None:
        """Refuse the operators and kinds that the profile lists, and complex numbers."""
        lacking, tensors = self.rules.unsupported_ops, op.inputs + op.outputs
        if device == HOST or signatures.is_laid_out(op):
            return None
        rewrite = "Move it to the start or the end of the model, or build it from other ops."
        if op.kind == "unknown":
            return Reason(f"placesim knows no TT-NN op for {op.type}", rewrite)
        if op.operator in lacking or op.kind in lacking:
            return Reason(f"TT-NN has no {op.operator}", rewrite)
        for tensor in tensors:
            if tensor.dtype.startswith(("complex", "obj")):
                return Reason(f"the cores have no {tensor.dtype}", rewrite)
        return None

    def for_graph(self, graph: Graph) -> Self:
        """Take a file's own grid and reserved L1, if this board can have them and none is set."""
        chip, recording = self._profile_chip, graph.recording
        if recording and recording.chip and self.profile.is_of(recording.chip):
            setup = recording.setup
            grid = setup.get("grid_y", 0), setup.get("grid_x", 0)
            is_possible = min(grid) > 0 and grid[0] * grid[1] <= self.rules.most_cores
            if is_possible and not self._is_set_by_user("rules.grid"):
                chip = chip._replace(grid=grid)
            # A compiler that has seen no board writes a token figure.
            reserved_bytes, usual_bytes = setup.get("l1_reserved_bytes", 0), chip.l1_reserved_bytes
            is_real = 0.5 * usual_bytes < reserved_bytes < usual_bytes + chip.l1_bank_bytes
            if is_real and not self._is_set_by_user("rules.l1_reserved_bytes"):
                chip = chip._replace(l1_reserved_bytes=reserved_bytes)
        target = copy(self)
        target.chip, target.knobs = chip, TtnnKnobs(chip.cores)
        return target

    def fuse(self, graph: Graph, devices: Sequence[str]) -> list[FusionGroup]:
        """Fuse a framework's graph. One that is laid out has been through the compiler already."""
        return fuse(graph, devices, () if graph.is_laid_out else self.enabled_fusions)

    def describe(
        self, graph: Graph, groups: Sequence[FusionGroup], repeats: Sequence[Repeat]
    ) -> Iterator[Node]:
        return signatures.describe(self.chip, self._weight_dtype, graph, groups)

    def input_layouts(self, graph: Graph) -> dict[str, TensorSpec]:
        return {each.name: storage.read_spec(each, self.chip) for each in graph.inputs}

    def select(
        self, signature: OpSignature, layouts: Sequence[TensorSpec | None], config: TtnnConfig
    ) -> TtnnSequence:
        # The times of a trace are without the gaps between kernels.
        gap_ms = 0.0 if signature.mode == TRACED else self.rules.launch_ms
        inputs = signature.resolve_inputs(layouts)
        return kernel_selection.select(self.chip, signature, inputs, config, gap_ms)

    def make_optimizer(self, lowering: Lowering) -> Optimizer | None:
        """Return tt-mlir's optimiser, for a graph that the compiler has yet to lay out."""
        is_open = self.rules.lowering == BY_TT_MLIR and not lowering.graph.is_laid_out
        return Optimizer(self.chip, lowering) if is_open else None

    def plan_memory(self, program: KernelProgram) -> MemoryPlan:
        return MemoryReplay(self.chip, program).to_plan()

    def find_remedies(
        self, space: TilingSpace, program: KernelProgram
    ) -> Iterator[tuple[Failure, Diagnostic | None]]:
        """Yield the failures that are worth showing, the first few with a remedy."""
        return remedies.RemedySearch(self.chip, space, program, self._with_weights).run()

    def diagnose(self, program: KernelProgram) -> Iterator[Diagnostic]:
        chip, rules = self.chip, self.rules
        modes = {node.signature.mode for node in program.nodes}
        yield from layout_audit.diagnose_layouts(program.graph, chip)
        yield from layout_audit.diagnose_grid(program.graph, self.profile, chip, self._profile_chip)
        if chip != self._profile_chip:
            grid, reserved_bytes = format_grid(chip.grid), chip.l1_reserved_bytes
            yield note("tenstorrent.recorded_chip", grid=grid, reserved_bytes=reserved_bytes)
        if FREE in modes and rules.lowering == BY_TT_MLIR and program.graph.has_edges:
            yield from () if program.graph.choices else [note("tenstorrent.compiler_layouts")]
        elif FREE in modes and not any(sequence.asked.is_set for sequence in program.sequences):
            yield note("tenstorrent.default_layouts")
        if modes == {TRACED}:
            yield note("tenstorrent.no_gaps")
        else:
            yield note("tenstorrent.dispatch", dispatch=rules.dispatch, gap_ms=rules.launch_ms)
        yield from layout_audit.diagnose_padding(program)
        yield from diagnose_collectives(program)
        yield from self._replaced

    def terms(self, device: str, counters: KernelCounters) -> Terms:
        """Return lanes for a kernel on the cores, PCIe for a copy, and a roofline for the host."""
        if isinstance(counters, TensixCounters):
            dram_gb_per_s = self.profile.devices[TENSIX].bandwidth_gb_per_s
            return time_kernel(self.rules, dram_gb_per_s, counters)
        if isinstance(counters, Transfer):
            return time_transfer(self.rules, counters)
        return super().terms(device, counters)

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """Return a weight's size in tiles. A conv's is one matrix, with a column an output."""
        if device == HOST or tensor.layout or not tensor.elements:
            return tensor.stored_bytes
        is_conv = len(tensor.shape) > 2 and tensor.shape[-1] < TILE and tensor.shape[0] > 1
        shape = (tensor.elements // tensor.shape[0], tensor.shape[0]) if is_conv else tensor.shape
        dtype = dtypes.cast_weight(None, tensor, self._weight_dtype)
        return TensorSpec(shape, dtype if len(shape) > 1 else tensor.dtype).size_bytes

    def host_link(self, to_host: bool) -> Link:
        """Return PCIe at the rate of large pages."""
        pcie = self.rules.pcie
        gb_per_s = pcie.read_gb_per_s if to_host else pcie.write_gb_per_s
        return Link(pcie.latency_ms, gb_per_s * 1e6, "")

    @property
    def on_chip_capacity_bytes(self) -> int:
        return self.chip.l1_bank_bytes

    @property
    def core_grid(self) -> Grid:
        return self.chip.grid

    @property
    def tuned_settings(self) -> dict[str, str]:
        return {"rules.lowering": TUNED} if self.rules.lowering == BY_TT_MLIR else {}

    def default_layouts(self, signature: OpSignature) -> Sequence[TensorSpec]:
        return signature.outputs

    def candidates(
        self,
        signature: OpSignature,
        layouts: Sequence[TensorSpec | None],
        saved: TtnnConfig,
        pin: TtnnConfig,
        is_movable: bool,
    ) -> list[TtnnConfig]:
        """Return memory configs, programs and blocks. The fidelity is the user's, and stays."""
        configs = list_candidates(
            self.chip, signature, signature.resolve_inputs(layouts), is_movable
        )
        return [keep_dtype(each._replace(fidelity=saved.fidelity), saved) for each in configs]

    def on_chip_bytes(self, sequence: TtnnSequence) -> tuple[int, tuple[int, ...]]:
        return sequence.count_peak_bytes(), tuple(
            each.l1_bytes(self.chip) for each in sequence.outputs
        )

    def setting(self, sequence: TtnnSequence) -> Setting:
        main = sequence.main
        assert main
        return Setting(
            choice=HOST if sequence.is_on_host else self.knobs.format(sequence.config),
            kernels=tuple(each.kernel for each in sequence.launches if not each.is_view),
            program=sequence.program,
            cores=main.counters.cores if isinstance(main.counters, TensixCounters) else None,
            tiling=dict(sequence.config.tiling),
            config=ttnn_arguments.format_arguments(sequence),
        )

    def stored_tensors(self, program: KernelProgram) -> Iterator[StoredTensor]:
        return layout_audit.list_stored_tensors(self.chip, program)

    def _with_weights(self, dtype: str) -> Self:
        """Return the same target, but for the dtype of a framework's weights."""
        target = copy(self)
        target.rules = self.rules.model_copy(update={"weight_dtype": dtype})
        return target

    @property
    def _weight_dtype(self) -> str:
        return dtypes.choose_weight_dtype(self.rules.weight_dtype, self.rules.activation_dtype)

    def _is_set_by_user(self, key: str) -> bool:
        """Return whether `--set` or a user's profile replaced the built-in chip's figure."""
        figure, chip = self.profile.figures[key], self.profile.chip
        if chip is None or chip not in profile_names():
            return figure.source == "override"
        built_in = load_profile(chip).figures.get(key, figure)
        return (figure.value, figure.source) != (built_in.value, built_in.source)

    def _derive_peak(self, profile: Profile) -> Profile:
        """Return the profile with the peak rate that follows from its grid and its clock."""
        flops_per_cycle = 2 * TILE**3 / self.rules.cycles.tile_product
        peak_tflops = (
            prod(parse_grid(self.rules.grid)) * flops_per_cycle * self.rules.clock_ghz / 1e3
        )
        return with_derived(profile, {_PEAK: (peak_tflops, "rules.grid and rules.clock_ghz")})
