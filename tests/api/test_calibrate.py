"""The machinery of a calibration. How well it predicts is tested on recorded timings."""

import json
import sys

import numpy as np
import onnxruntime
import pytest

import placesim
from placesim.calibration import numpy_runner, ort_runner, session, suite
from placesim.calibration.suite import Network


@pytest.mark.parametrize("net", list(suite.networks(1)), ids=lambda net: net.name)
def test_numpy_computes_what_onnx_runtime_does(net, tmp_path):
    runner, draw = numpy_runner.Runner(net, 1, tmp_path), np.random.default_rng(0)
    feeds = {name: draw.random(net.shapes[name], np.float32) for name in net.inputs}
    runner.given |= feeds
    ours = runner.run()
    theirs = onnxruntime.InferenceSession(ort_runner.to_onnx(net)).run(net.outputs, feeds)
    for name, expected in zip(net.outputs, theirs, strict=True):
        assert ours[name].shape == expected.shape == net.shapes[name]
        np.testing.assert_allclose(ours[name], expected, rtol=2e-3)


def small_suite(each):
    for size in (8, 16, 24):
        net = Network(f"net-{size}")
        net.pool("MaxPool", net.conv_relu(net.input(1, 16, size, size), 32, 3), 2, 2)
        net.op("Softmax", net.dense(net.input(size, 256), 256))
        yield net


@pytest.mark.parametrize("runtime", ["ONNX Runtime", "numpy"])
def test_a_calibration_writes_a_profile_and_its_timings(cli, monkeypatch, tmp_path, runtime):
    monkeypatch.setattr(suite, "networks", small_suite)
    monkeypatch.setattr(session, "_MOST_ROUNDS", 3)
    if runtime == "numpy":
        monkeypatch.setitem(sys.modules, "placesim.calibration.ort_runner", None)
    out, trace = tmp_path / "mine.toml", tmp_path / "mine.csv"
    status, output, progress = cli("calibrate", "-o", out, "--quick", "--trace", trace, "--json")
    report = json.loads(output)
    assert (status, report["left_out"], "Fitting" in progress) == (0, "workloads", True)
    assert any("not installed" in each for each in report["warnings"]) == (runtime == "numpy")
    assert len(placesim.validate(trace, out).ops) == report["rows"] >= 12
    result = placesim.simulate(placesim.load("zoo:resnet18"), out)
    assert result.basis == "fitted"
    assert any(f"1 thread, {runtime}" in note for note in result.notes)


def test_bad_options_stop_it_before_it_measures(cli, monkeypatch, tmp_path):
    monkeypatch.delattr(session, "measure")
    assert cli("calibrate", "-o", tmp_path / "gone/x.toml")[0] == 2
    assert "--threads 0" in cli("calibrate", "-o", tmp_path / "x.toml", "--threads", 0)[2]
