"""Tenstorrent's Wormhole and Blackhole under TT-NN: a grid of Tensix cores, and their host."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from placesim.cost import roofline
from placesim.cost.kernel_time import cost
from placesim.errors import PlacesimError
from placesim.hardware import Profile, load_profile, profile_names
from placesim.hardware.loader import with_derived
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.lowering.kernels import KernelCounters, KernelProgram, Reason, Terms
from placesim.schedule import Link
from placesim.strict_models import validating
from placesim.targets.derived import warn_of_replaced
from placesim.targets.fallback import FirstAble
from placesim.targets.tenstorrent import (
    conversion,
    counters,
    knobs,
    layout_audit,
    lowering,
    remedies,
)
from placesim.targets.tenstorrent.compilation import Compilation
from placesim.targets.tenstorrent.rules import HOST, TENSIX, Chip, Rules, chip_of, grid_text
from placesim.targets.tenstorrent.runtime_options import Ttnn
from placesim.targets.tenstorrent.sequence import Call
from placesim.targets.tenstorrent.signatures import FREE, TRACED
from placesim.targets.tenstorrent.space import Space
from placesim.targets.tenstorrent.storage import TILE, TensorSpec

_PEAK = f"devices.{TENSIX}.matrix_tflops"


class Tenstorrent(FirstAble):
    """The `Target` of Tenstorrent's boards. One chip of a board is simulated."""

    whatifs = Ttnn

    def __init__(self, profile: Profile) -> None:
        if profile.devices.keys() != {TENSIX, HOST} or profile.estimator or profile.links:
            raise PlacesimError(
                f"devices: a Tenstorrent profile has {TENSIX} and {HOST}, and no links or estimator"
            )
        with validating("rules"):
            self.rules = Rules.model_validate(profile.rules)
        self.chip = chip_of(profile, self.rules)
        self.profile = self._with_peak(profile)
        self._replaced = warn_of_replaced(profile, self.profile)
        self._times_ms: dict[KernelCounters, float] = {}

    def convert(self, graph: Graph) -> Graph:
        """The graph in the dtypes that the chip has."""
        return conversion.convert(graph, self.rules)

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """Matrices are tiled. A conv's weights are one matrix, with a column for each output."""
        if device == HOST or tensor.layout or not tensor.elements:
            return tensor.stored_bytes
        is_conv = len(tensor.shape) > 2 and tensor.shape[-1] < TILE and tensor.shape[0] > 1
        shape = (tensor.elements // tensor.shape[0], tensor.shape[0]) if is_conv else tensor.shape
        is_cast = len(shape) > 1 and tensor.dtype == self.rules.activation_dtype
        return TensorSpec(shape, self.rules.weight_dtype if is_cast else tensor.dtype).size_bytes

    def refusal(self, op: Op, device: str) -> Reason | None:
        """TT-NN lacks the operators and kinds that the profile lists, and complex numbers."""
        lacking, tensors = self.rules.unsupported_ops, (*op.inputs, *op.outputs)
        if device == HOST or any(each.layout for each in tensors):
            return None
        rewrite = "Move it to the start or the end of the model, or build it from other ops."
        if op.kind == "unknown":
            return Reason(f"placesim knows no TT-NN op for {op.type}", rewrite)
        if op.operator in lacking or op.kind in lacking:
            return Reason(f"TT-NN has no {op.operator}", rewrite)
        if dtype := next(
            (t.dtype for t in tensors if t.dtype.startswith(("complex", "obj"))), None
        ):
            return Reason(f"the cores have no {dtype}", rewrite)
        return None

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
        """TT-NN's kernels, and the allocator's verdict on them."""
        compilation = Compilation(self._as_compiled_for(graph), self.rules, graph, choices)
        sequences = compilation.sequences(compilation.picks)
        replay = compilation.replay(sequences)
        # A kernel that was traced did fit, whatever is guessed here of its shards.
        replay.failures = [
            each for each in replay.failures if compilation.tasks[each[0]].signature.mode != TRACED
        ]
        done = lowering.lowered(compilation, sequences, replay)
        notes, warnings = layout_audit.remarks(graph, compilation.chip)
        notes += [*self._notes(compilation), *layout_audit.padding_notes(sequences)]
        done = replace(
            done, notes=tuple(notes), warnings=(*done.warnings, *warnings, *self._replaced)
        )
        if not replay.failures:
            return done
        space = Space(compilation, {}, self._time_ms)
        return replace(done, failures=tuple(remedies.explained(space, sequences, replay)))

    def choice_of(self, text: str) -> Choice:
        """From words such as 'height_sharded:56 act_block_h:2'."""
        choice = knobs.choice_of(knobs.parse(text))
        knobs.pick_of(choice, self.chip._replace(grid=(1, self.rules.most_cores)))
        return choice

    def space(
        self, graph: Graph, choices: Mapping[str, Choice], pins: Mapping[str, Choice]
    ) -> Space:
        """Each tensor's place, and each op's program, blocks and slices."""
        return Space(
            Compilation(self._as_compiled_for(graph), self.rules, graph, choices),
            pins,
            self._time_ms,
        )

    def terms(self, device: str, work: KernelCounters) -> Terms:
        """Lanes for a kernel on the cores, PCIe for a copy, and a roofline for the host."""
        if isinstance(work, counters.TensixCounters):
            return counters.terms(self.rules, self.profile.devices[TENSIX].bandwidth_gb_per_s, work)
        if isinstance(work, counters.Transfer):
            return counters.transfer_terms(self.rules, work)
        return roofline.terms(self.profile, device, work)

    def bus(self, to_host: bool) -> Link:
        """PCIe, with large pages."""
        pcie = self.rules.pcie
        gb_per_s = pcie.read_gb_per_s if to_host else pcie.write_gb_per_s
        return Link(pcie.latency_ms, gb_per_s * 1e6, "")

    def _time_ms(self, call: Call) -> float:
        if call.work not in self._times_ms:
            device = HOST if call.is_on_host else TENSIX
            found = cost(self.profile, device, call.work, self.terms(device, call.work))
            self._times_ms[call.work] = found.duration_ms
        return self._times_ms[call.work]

    def _as_compiled_for(self, graph: Graph) -> Chip:
        """A file's own grid and reserved L1 count, if this board can have them and none is set."""
        chip, recording = self.chip, graph.recording
        if not (recording and recording.chip and self.profile.is_of(recording.chip)):
            return chip
        setup = recording.setup
        grid = setup.get("grid_y", 0), setup.get("grid_x", 0)
        is_possible = min(grid) > 0 and grid[0] * grid[1] <= self.rules.most_cores
        if is_possible and not self._is_set_by_user("rules.grid"):
            chip = chip._replace(grid=grid)
        # A compiler that has seen no board writes a token figure.
        reserved = setup.get("l1_reserved_bytes", 0)
        is_real = (
            0.5 * chip.l1_reserved_bytes < reserved < chip.l1_reserved_bytes + chip.l1_bank_bytes
        )
        if is_real and not self._is_set_by_user("rules.l1_reserved_bytes"):
            chip = chip._replace(l1_reserved_bytes=reserved)
        return chip

    def _is_set_by_user(self, key: str) -> bool:
        """Return whether `--set` or a user's profile replaced the built-in chip's figure."""
        figure, chip = self.profile.figures[key], self.profile.chip
        if chip is None or chip not in profile_names():
            return figure.source == "override"
        built_in = load_profile(chip).figures.get(key, figure)
        return (figure.value, figure.source) != (built_in.value, built_in.source)

    def _notes(self, compilation: Compilation) -> Iterator[str]:
        chip, modes = compilation.chip, {task.signature.mode for task in compilation.tasks}
        if chip != self.chip:
            yield (
                f"As the file describes its chip, the grid is {grid_text(chip.grid)} and "
                f"{chip.l1_reserved_bytes:,} B of L1 are reserved."
            )
        if modes == {TRACED}:
            yield "The gaps between kernels depend on the host's code, and are left out."
            return
        if FREE in modes and not any(config.is_set for config in compilation.picks):
            yield (
                "Tensors are tiled and interleaved in DRAM, with TT-NN's default configs. "
                "`placesim tile` looks for better ones."
            )
        yield (
            f"Dispatch is {self.rules.dispatch}, at {self.rules.launch_ms * 1e3:.3g} us a kernel "
            "(rules.dispatch)."
        )

    def _with_peak(self, profile: Profile) -> Profile:
        """The peak follows from the grid and the clock."""
        flops = 2 * TILE**3 / self.rules.cycles.tile_product
        peak = self.chip.cores * flops * self.rules.clock_ghz / 1e3
        return with_derived(profile, {_PEAK: (peak, "rules.grid and rules.clock_ghz")})
