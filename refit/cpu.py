"""The built-in CPU, from the timings that `measure_cpu` kept."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from placesim.api.validation import refining
from placesim.api.validation.evidence import Evidence
from placesim.calibration import machine
from placesim.calibration.machine import Setup
from placesim.cost.fitting import holdout
from placesim.cost.fitting.holdout import Outcome
from placesim.cost.fitting.samples import Chip
from placesim.frontends.traces import Trace, table
from placesim.hardware import Profile
from placesim.hardware.schema import DataSource
from placesim.targets import target_of
from refit import ROOT, TIMINGS

_CALIBRATION = TIMINGS / "cpu-calibration.csv"


@cache
def facts() -> Any:
    """Return the machine's `setup`, and `model_ms`: the times of the models that test the fit."""
    return json.loads((TIMINGS / "cpu.json").read_text())


@cache
def trace() -> Trace:
    """Return the calibration's timings."""
    return table.trace_of("cpu", _CALIBRATION.read_text())


@cache
def peak_rates() -> Profile:
    """Return the profile at peak rates that the fit starts from."""
    return machine.profile(Setup(**facts()["setup"]), trace().rows)


@cache
def outcome() -> Outcome:
    """Return the fit, with its held-out cases."""
    evidence = Evidence(target_of(peak_rates()), strict=True)
    evidence.add_trace("cpu", trace(), Path())
    return holdout.fit({peak_rates().name: Chip(peak_rates())}, evidence.samples["cpu"])


@cache
def profile() -> Profile:
    """Return the profile as it is shipped."""
    [fitted] = outcome().profiles.values()
    source = DataSource(path=_CALIBRATION.relative_to(ROOT).as_posix(), rows=len(trace().rows))
    return refining.with_sources(fitted, [source], Setup(**facts()["setup"]).note)
