"""The accuracy that is promised, on held-out timings, and the files that `refit` generates."""

from statistics import fmean, median

import pytest

import placesim
from helpers import is_in_the_manual
from refit import experiments, profiles, tables

pytestmark = pytest.mark.usefixtures("data")


def errors(pairs):
    return [abs(each.estimate.time_ms / each.sample.measured_ms - 1) for each in pairs]


def coverage(pairs):
    return fmean(each.estimate.covers(each.sample.measured_ms) for each in pairs)


def test_whole_models_on_the_cpu():
    missed = errors(experiments.cpu_models())
    assert (len(missed), median(missed) <= 0.15, max(missed) <= 0.3) == (7, True, True)
    assert 0.8 <= coverage(experiments.cpu_model_ops()) <= 0.97


def test_the_ane():
    pairs = experiments.apple("workload")
    assert median(errors(each for each in pairs if not each.sample.is_model)) <= 0.2
    assert 0.8 <= coverage(pairs) <= 0.97


def test_mobilenet_on_a_chip_that_was_left_out():
    pairs = [each for each in experiments.apple("chip") if "MobileNet" in each.sample.workload]
    assert [each.sample.chip for each in pairs] == ["apple-a16", "apple-a17-pro"]
    assert all(1 / 1.5 <= each.estimate.time_ms / each.sample.measured_ms <= 1.5 for each in pairs)


def test_the_estimator_gives_every_share_of_the_plan_that_it_is_fitted_to(data):
    error = placesim.validate(data / "samples/002_9e6c7ceebc369183.txt", "ane").estimator
    assert (error.shares, error.worst_error <= 0.02) == (511, True)


def test_a_chip_with_little_data_has_wider_intervals():
    graph = placesim.load("zoo:resnet50")
    a16, m4 = (placesim.simulate(graph, hw).interval_ms for hw in ("apple-a16", "apple-m4"))
    assert a16[1] / a16[0] > m4[1] / m4[0]


def test_the_built_in_profiles_are_current(write):
    # Another processor rounds differently, so the predictions are compared and not the bytes.
    graphs = [placesim.load(f"zoo:{name}") for name in ("resnet18", "whisper-tiny-encoder")]
    spec = tables.ROOT / "hw_profiles/spec"
    for name, text in profiles.texts().items():
        path = write(text.replace('extends = "spec', f'extends = "{spec}'), f"{name}.toml")
        for graph in graphs:
            old, new = (placesim.simulate(graph, hw) for hw in (name, path))
            assert (old.latency_ms, *old.interval_ms) == pytest.approx(
                (new.latency_ms, *new.interval_ms), rel=0.02
            )


def test_the_summary_table_is_current():
    assert is_in_the_manual("summary", tables.tables()["summary"])
