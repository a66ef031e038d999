"""What a user's files say about one chip, checked before anything is fitted to it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from placesim import formats, words
from placesim.analysis import basis, loading
from placesim.analysis.timings import sampling
from placesim.devices import Family
from placesim.errors import PlacesimError, located, unknown_name
from placesim.fitting import shares
from placesim.fitting.samples import Sample, predict
from placesim.formats import traces
from placesim.formats.traces import Fault, Row, Trace
from placesim.graph import Graph, Op
from placesim.hardware import ALIASES

Paths = str | Path | Sequence[str | Path]
# No chip is this far from its profile, and neighbouring units are a thousand times apart.
_SUSPECT_RATIO = 100
# An assumption: a memory on chip that the profile leaves out may be this many times as fast.
_ON_CHIP = 32


@dataclass(slots=True)
class Evidence:
    """Timings and compute plans, by the file that has them."""

    family: Family
    strict: bool
    """Whether a bad row is an error. Otherwise it is skipped with a warning."""
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    plans: dict[str, Graph] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read(
        self,
        paths: Paths,
        total_ms: float | None,
        graph: str | Path | None,
        dims: Mapping[str, int] | None,
    ) -> None:
        """Add files. The other arguments describe a single model."""
        paths = [paths] if isinstance(paths, str | Path) else list(dict.fromkeys(paths))
        basis.check_total(total_ms)
        if not paths:
            raise PlacesimError("no trace is given")
        if len(paths) > 1 and (total_ms or graph):
            raise PlacesimError(
                "--total-ms and --graph describe one model. For several, list them in a table "
                "with the columns plan and time_ms"
            )
        for path in paths:
            found, file = loading.load_timed(path, graph, dims), formats.describe(path)
            with located(file):
                if isinstance(found, Graph):
                    self._add_model(file, found, total_ms)
                elif total_ms or graph:
                    raise PlacesimError("a trace has its own times and shapes. Drop the option")
                else:
                    self.add_trace(file, found, Path(path).parent)

    def add_trace(self, file: str, trace: Trace, folder: Path) -> None:
        """Add a trace's rows. Plans that it names are relative to `folder`."""
        faults, rows, samples = list(trace.bad), [], []
        chips = {row.chip for row in trace.rows if row.chip}
        for row in trace.rows:
            try:
                self._check_origin(row, chips)
                rows.append(replace(row, workload=row.workload or file))
                if not isinstance(row.subject, Op):
                    samples.append(sampling.of_model(self.family, rows[-1], _model(row, folder)))
            except PlacesimError as error:
                faults.append((row.number, str(error)))
        samples += sampling.of_ops(self.family, rows)
        too_fast = dict(self._too_fast(samples))
        samples = [each for each in samples if each.row not in too_fast]
        faults += too_fast.items()
        if not samples:
            raise PlacesimError(traces.first_of(faults or trace.unusable))
        if faults and self.strict:
            raise PlacesimError(f"{traces.first_of(faults)}. --skip-bad-rows leaves such rows out")
        self.samples[file] = sorted(samples, key=lambda sample: sample.row)
        self.notes += [f"{Path(file).name}: {note}" for note in trace.notes]
        doubts = [*traces.skipped(faults), *traces.skipped(trace.unusable)]
        chip = trace.run.recording.chip if trace.run and trace.run.recording else None
        if not self.family.profile.is_of(chip):
            doubts.append(f"It seems to be of {chip}, and --hw is {self.family.profile.name}.")
        self.warnings += [f"{file}: {each}" for each in (*doubts, *self._doubts(rows, samples))]

    def _add_model(self, file: str, graph: Graph, total_ms: float | None) -> None:
        recording, chip = graph.recording, None
        if total_ms is None and recording and recording.measured:
            total_ms, chip = recording.measured.median_ms, recording.chip
            chip = chip or recording.measured.machine
        has_shares = bool(shares.priced(graph))
        if not has_shares and total_ms is None and not graph.costs:
            raise PlacesimError("it holds no times. Add --total-ms with your timing of this model")
        if not graph.has_shapes:
            raise PlacesimError(f"it can only be used with its shapes. {graph.shapes_from}")
        if has_shares and self.family.profile.estimator:
            self.plans[file] = graph
        elif total_ms is None:
            raise PlacesimError(
                "its shares are Core ML's estimates, which only an Apple profile has"
            )
        if total_ms is not None:
            row = Row(1, graph.name, total_ms, graph, chip=chip)
            self.add_trace(file, Trace(graph.name, "", (row,)), Path())

    def _check_origin(self, row: Row, chips: set[str]) -> None:
        profile = self.family.profile
        if row.device and row.device not in profile.devices:
            raise unknown_name("device", row.device, profile.devices)
        names = {_bare(name) for name in (profile.chip, profile.name, profile.architecture) if name}
        # A profile of the user's own making stands for whichever one chip the trace is from.
        if row.chip and _bare(row.chip) not in names and (profile.chip or len(chips) > 1):
            raise PlacesimError(
                f"it was timed on another chip: '{row.chip}', and the profile is of "
                f"{profile.chip or profile.name}. Give that chip's profile as --hw, or one of your "
                f"own with chip = '{row.chip}'"
            )

    def _too_fast(self, samples: Sequence[Sample]) -> Iterator[Fault]:
        profile = self.family.profile
        for sample in samples:
            rates, floor = profile.devices[sample.device], profile.floor(sample.device)
            flops = sum(part.work.matrix_flops * part.count for part in sample.parts)
            limit_ms = sample.limit_ms * floor
            compute_ms = flops / rates.matrix_tflops / 1e9 * floor
            least_ms = max(compute_ms / rates.headroom, limit_ms / max(rates.headroom, _ON_CHIP))
            if sample.measured_ms < least_ms:
                yield (
                    sample.row,
                    f"{sample.measured_ms:.3g} ms is {limit_ms / sample.measured_ms:,.0f} times "
                    f"faster than the physical limit of {profile.name}, {limit_ms:.3g} ms. Check "
                    "the unit of the times, the shapes and the chip",
                )

    def _doubts(self, rows: Sequence[Row], samples: Sequence[Sample]) -> Iterator[str]:
        ops = (row.subject for row in rows if isinstance(row.subject, Op))
        if unknown := [op.type for op in ops if op.kind == "unknown"]:
            yield f"Unknown ops are costed by their bytes, as one kind: {words.tally(unknown)}."
        launch_ms = self.family.profile.runtime.launch_ms
        hosted = {row.number for row in rows if row.host}
        alone = [each for each in samples if not each.is_model and each.row not in hosted]
        if alone and all(0 < launch_ms.get(s.device, 0) <= s.measured_ms for s in alone):
            yield (
                "The times are taken as the kernels' alone, yet each is longer than a launch. If "
                "you timed calls from the host, add a column host with 'call' or 'copies'."
            )
        some = samples[:: len(samples) // 200 + 1]
        pairs = ((each.measured_ms, predict(self.family.profile, each).time_ms) for each in some)
        ratios = [measured_ms / predicted_ms for measured_ms, predicted_ms in pairs if predicted_ms]
        if ratios and median(ratios) > _SUSPECT_RATIO:
            yield (
                f"The times are about {median(ratios):,.0f} times the predictions. Check their "
                "unit, and that they are from this chip."
            )


def _model(row: Row, folder: Path) -> Graph:
    if isinstance(row.subject, Graph):
        return row.subject
    path = str(row.subject)
    return loading.load(path if loading.is_zoo(path) else folder.absolute() / path, dims=row.dims)


def _bare(chip: str) -> str:
    """The same for 'apple-m2-pro' and 'M2 Pro'."""
    return re.sub(r"^apple|[^a-z0-9]", "", ALIASES.get(chip.lower(), chip.lower()))
