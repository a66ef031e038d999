"""`validate`, `fit` and `calibrate`. numpy and scipy load only when one of them is called."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from placesim import files
from placesim.config.setup import set_up
from placesim.errors import PlacesimError
from placesim.file_kinds import FileKind
from placesim.passes.precision import is_precision_key
from placesim.results.validation import FitReport, Validation
from placesim.targets import target_of


def validate(
    traces: str | Path | Sequence[str | Path],
    hw: str | Path,
    *,
    total_ms: float | None = None,
    graph: str | Path | None = None,
    dims: Mapping[str, int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Validation:
    """Predict each timed row. A bad row is skipped, and listed in `uncounted`.

    Args:
        traces: Tables of timings, ONNX Runtime profiles, compute plans, or one model.
        hw: A profile's name or path.
        total_ms: Your own timing, where `traces` is one model.
        graph: The model that has that plan's shapes.
        dims: That model's flexible dimensions.
        overrides: Values of the profile by dotted key, and a whole model's precision.

    Raises:
        PlacesimError: For any bad input.
    """
    from placesim.api.validation import scoring
    from placesim.api.validation.evidence import Evidence

    evidence = Evidence.for_setup(set_up(hw, overrides or {}, None), strict=False, for_fit=False)
    evidence.read(traces, total_ms, graph, dims)
    return scoring.score(evidence)


@files.protect_inputs()
def fit(
    traces: str | Path | Sequence[str | Path],
    hw: str | Path,
    output: str | Path,
    *,
    total_ms: float | None = None,
    graph: str | Path | None = None,
    dims: Mapping[str, int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    skip_bad_rows: bool = False,
) -> FitReport:
    """Refine a profile from timings, and write it to `output`. The arguments are `validate`'s.

    Raises:
        PlacesimError: For any bad input, and for a bad row unless `skip_bad_rows` is set. Nothing
            is written then.
    """
    from placesim.api.validation import refining
    from placesim.api.validation.evidence import Evidence

    files.check_writable(output, [traces] if isinstance(traces, str | Path) else traces)
    setup = set_up(hw, overrides or {}, None)
    evidence = Evidence.for_setup(setup, strict=not skip_bad_rows, for_fit=True)
    evidence.read(traces, total_ms, graph, dims)
    # A precision describes the model that was timed, and must not become the profile's default.
    figures = {key: value for key, value in setup.overrides.items() if not is_precision_key(key)}
    evidence.target = set_up(hw, figures, None).target
    return refining.refine(evidence, output)


def calibrate(
    output: str | Path,
    *,
    quick: bool = False,
    threads: int = 1,
    trace: str | Path | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> FitReport:
    """Measure this machine's CPU, and write its profile to `output`.

    Args:
        output: The profile's path.
        quick: Take under a minute instead of about three.
        threads: How many threads the runtime uses.
        trace: Where to keep the timings, as a table that `fit` reads.
        progress: Called with what is being done, and the fraction that is done.
    """
    from placesim.api.validation import refining
    from placesim.api.validation.evidence import Evidence
    from placesim.calibration import machine, session
    from placesim.frontends.traces import table

    if not 1 <= threads <= machine.cores():
        raise PlacesimError(
            f"--threads {threads}: must be from 1 to {machine.cores()}, the cores here"
        )
    files.check_writable(output, kind=FileKind.PROFILE)
    if trace is not None:
        files.check_writable(trace, [output], kind=FileKind.TIMINGS)
    setup, rows, warnings = session.measure(quick, threads, progress or (lambda *_: None))
    text = table.write(rows)
    if trace is not None:
        files.write_text(trace, text)
    timings = table.trace_of("calibration", text)
    evidence = Evidence(
        target_of(machine.profile(setup, timings.rows)), False, diagnostics=warnings
    )
    evidence.add_trace(str(trace or "calibration"), timings, Path())
    return refining.refine(evidence, output, setup.note)
