import json
from functools import partial

import pytest

import made_up_chip
import placesim
from helpers import ROOT, compute_plan, mil, t
from made_up_chip import HEADER, table, true_ms
from placesim.hardware import load_profile


@pytest.fixture
def npu(write):
    return write(made_up_chip.PROFILE, "npu.toml")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "fitted.toml"


@pytest.fixture
def csv(write):
    return partial(write, name="trace.csv")


def predicted_ms(write, hw, *lines):
    path = write("\n".join([HEADER, *(f"w,{line},1e5" for line in lines)]), "probe.csv")
    return [op.predicted_ms for op in placesim.validate(path, hw).ops]


def test_a_new_chip_is_learnt_from_its_timings(write, csv, npu, out):
    report = placesim.fit(csv(table(200)), npu, out)
    assert (report.left_out, report.warnings) == ("workloads", ())
    assert report.median_error < 0.01 < 0.4 < report.median_error_before
    assert {each.kind for each in report.by_kind} == {"matmul", "activation", "softmax", "copy"}
    probes = "matmul,3000x3000;3000x3000,fp16", "softmax,900x900,fp16", "relu,40x40,fp16"
    true = true_ms("matmul", 3000, 3000, 3000), true_ms("softmax", 900, 900, 0), 0.0041
    assert predicted_ms(write, out, *probes) == pytest.approx(true, rel=0.03)


@pytest.mark.parametrize("workloads", [1, 8])
def test_the_intervals_hold_nine_new_timings_in_ten(write, csv, npu, out, workloads):
    placesim.fit(csv(table(400, noise=0.2, workloads=workloads)), npu, out)
    result = placesim.validate(write(table(1000, noise=0.2, seed=1), "new.csv"), out)
    assert 0.86 <= result.coverage <= 0.97


def test_wild_rows_and_repeats_do_not_move_the_fit(write, csv, npu, out):
    wild = "model0,softmax,512x512,fp16,9\n" * 300 + "model1,softmax,256x256,fp16,7\n"
    report = placesim.fit(csv(table(80) + wild), npu, out)
    assert report.distinct_rows == 82
    true = true_ms("softmax", 500, 500, 0)
    assert predicted_ms(write, out, "softmax,500x500,fp16") == pytest.approx([true], rel=0.05)


def test_a_short_trace_leaves_other_kinds_alone(write, csv, npu, out):
    others = "relu,999x999,fp16", "conv,1x64x56x56;64x64x3x3,fp16", "softmax,99x999,fp16"
    for hw in (npu, "ane"):
        report = placesim.fit(csv(table(6, ["matmul"], scale=5, workloads=1)), hw, out)
        assert report.median_error < report.median_error_before / 2
        assert predicted_ms(write, out, *others) == predicted_ms(write, hw, *others)


def test_one_very_slow_kind_does_not_drag_its_relatives(write, csv, npu, out):
    slow = table(20, ["softmax"], scale=50).partition("\n")[2]
    placesim.fit(csv(table(60, ["matmul", "relu", "copy"]) + slow), npu, out)
    before, after = (predicted_ms(write, hw, "add,999x999;999x999,fp16")[0] for hw in (npu, out))
    assert 1 <= after / before <= 1.7


def test_intervals_widen_beyond_the_fitted_range(write, csv, npu, out):
    placesim.fit(csv(table(100, ["relu"], noise=0.05)), npu, out)
    lines = "relu,500x500,fp16", "relu,90000x90000,fp16", "relu,500x500,fp32", "exp,500x500,fp16"
    probe = write("\n".join([HEADER, *(f"w,{line},1e5" for line in lines)]), "probe.csv")
    ops = placesim.validate(probe, out).ops
    inside, beyond, *unseen = (op.interval_ms[1] / op.interval_ms[0] for op in ops)
    assert inside < 1.3 < 3 < beyond < min(unseen)


def test_no_prediction_beats_the_peak_unless_the_timings_do(write, csv, npu, out):
    probe, peak_ms = "matmul,4000x4000;4000x4000,fp16", 2 * 4000**3 / 1e10
    placesim.fit(csv(table(40, ["matmul"], scale=0.48)), npu, out)
    assert predicted_ms(write, out, probe)[0] >= peak_ms
    report = placesim.fit(csv(table(40, ["matmul"], scale=0.35)), npu, out)
    assert predicted_ms(write, out, probe) == pytest.approx([0.7 * peak_ms], rel=0.05)
    assert "faster on the npu than the rates" in report.warnings[0]


def test_the_hosts_copies_stay_out_of_the_kernels_time(write, csv, npu, out):
    lines = table(120, ["relu", "matmul"]).splitlines()
    hosted = [
        f"h{n},relu,{n}x999,fp16,{true_ms('relu', n, 999, 0) + 0.3 + n * 999 * 4 / 2e6},copies"
        for n in range(100, 3000, 150)
    ]
    report = placesim.fit(csv("\n".join([f"{HEADER},host", *lines[1:], *hosted])), npu, out)
    assert report.median_error < 0.02
    true = true_ms("relu", 2000, 999, 0)
    assert predicted_ms(write, out, "relu,2000x999,fp16") == pytest.approx([true], rel=0.03)


def test_a_whole_models_time(cli, out):
    status, page, _ = cli("fit", "zoo:resnet18", "--total-ms", 3, "--hw", "ane", "-o", out)
    assert (status, "nothing to hold out" in page) == (0, True)
    result = placesim.simulate(placesim.load("zoo:resnet18"), out)
    assert (result.latency_ms, result.basis) == (pytest.approx(3, rel=0.03), "fitted")


def test_a_table_of_whole_models(write, csv, npu, out):
    write((ROOT / "plans/resnet18.json").read_text(), "mine.json")
    plans = [("mine.json", {}), *(("zoo:resnet50", {"batch": n}) for n in (1, 4)), ("zoo:bert", {})]
    lines = ["plan,dims,time_ms"]
    for plan, dims in plans:
        graph = placesim.load(plan if "zoo:" in plan else npu.parent / plan, dims=dims)
        cell = " ".join(f"{key}={size}" for key, size in dims.items())
        lines.append(f"{plan},{cell},{3 * placesim.simulate(graph, npu).latency_ms}")
    report = placesim.fit(csv("\n".join(lines)), npu, out)
    assert report.median_error_before == pytest.approx(2 / 3)
    assert report.median_error < 0.15


def test_shares_fit_the_estimator_and_no_time(write, out):
    # A relu moves 2 elements at 2e-8 ms each. Reading 2 at 6e-8 gives the add 3 times its share.
    x = t(1000, 1000)
    graph = write(mil(f"{x} x", f"{x} y = relu(x = x)", f"{x} out = add(x = x, y = y)"), "g.mil")
    shares = {"0_relu_x": ("ANE", "ANE CPU", 25), "1_add_x_y": ("ANE", "ANE CPU", 75)}
    plan = write(compute_plan(shares), "plan.json")
    report = placesim.fit(plan, "ane", out, graph=graph)
    assert report.estimator.worst_error < 0.002 < 0.1 < report.estimator_before.worst_error
    assert load_profile(out).estimator["ane"]["add_element_ms"] == pytest.approx(6e-8, rel=0.005)
    assert load_profile(out).fit == load_profile("ane").fit


def test_a_fit_repeats_and_stands_alone(csv, npu, out):
    trace = csv(table(60, noise=0.1))
    placesim.fit(trace, npu, out)
    first = out.read_text()
    placesim.fit(trace, npu, out)
    npu.unlink()
    assert "in sample" in placesim.validate(trace, out).notes[0]
    assert out.read_text() == first
    fit = placesim.describe_hardware(out)["fit"]
    assert [(each["path"], each["rows"]) for each in fit["data"]] == [("trace.csv", 60)]
    assert fit["devices"]["npu"]["op_error"]["cases"] == 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table(8) + "w,relu,4,fp16,0", "row 9: its time is 0 ms"),
        (table(8) + "w,relu,4,fp16,-2", "row 9: its time is -2 ms"),
        (table(8) + "w,relu,4,fp16,", "row 9: its time is missing"),
        (table(8, scale=1e-3), "faster than the physical limit of apple-m4"),
        (table(3), "too little data: 3 distinct ops"),
        (HEADER + "\nw,relu,4,fp16,1" * 9, "too little data: 1 distinct op."),
        (HEADER, "a header and no rows"),
        (f"{HEADER},chip\nw,relu,4,fp16,1,tt-n150", "timed on another chip: 'tt-n150'"),
        (f"{HEADER},device\nw,relu,4,fp16,1,npu", "unknown device 'npu'"),
        ("plan,time_ms\ngone.onnx,1", "gone.onnx: no such file"),
        (mil(f"{t(4)} x", f"{t(4)} out = relu(x = x)"), "holds no times. Add --total-ms"),
    ],
)
def test_bad_evidence_leaves_the_old_profile_whole(cli, csv, out, text, message):
    out.write_text("old")
    status, output, error = cli("fit", csv(text), "--hw", "ane", "-o", out)
    assert (status, output, error.count("\n"), out.read_text()) == (2, "", 1, "old")
    assert message in error
    assert "trace.csv" in error


def test_bad_rows_can_be_skipped_with_a_warning(cli, csv, out):
    trace = csv(table(8).replace(HEADER, f"{HEADER},chip") + "w,relu,4,fp16,0\nw,exp,9,fp16,1,M4")
    status, output, _ = cli("fit", trace, "--hw", "ane", "-o", out, "--skip-bad-rows", "--json")
    assert (status, json.loads(output)["rows"]) == (0, 9)
    assert "Skipped row 9" in json.loads(output)["warnings"][0]


def test_the_output_is_checked_first(cli, csv, tmp_path):
    trace = csv(table(8))
    for output in (trace, tmp_path, tmp_path / "gone/x.toml", "-"):
        assert cli("fit", trace, "--hw", "ane", "-o", output)[0] == 2
    assert trace.read_text() == table(8)


def test_a_released_fit_keeps_its_predictions(write):
    hw = ROOT / "tests/released/profile-v1-fitted.toml"
    # 2 x 1000^3 FLOPs at 10 TFLOP/s, twice over, and a dispatch of 4 us.
    probe = write(f"{HEADER}\nw,matmul,1000x1000;1000x1000,fp16,0.4", "probe.csv")
    [op] = placesim.validate(probe, hw).ops
    assert (op.predicted_ms, *op.interval_ms) == pytest.approx((0.404, 0.3636, 0.4848))
