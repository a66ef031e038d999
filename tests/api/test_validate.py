import json

import pytest

import made_up_chip
import placesim
from helpers import EXAMPLE, ROOT
from made_up_chip import HEADER, table
from tt import tracy

TIMINGS = ROOT / "plans/squeezenet-timings.csv"
# At peak rates these take 0.2, 0.04 and 0.08 ms, and 0.001 ms each to dispatch.
BY_HAND = f"""{HEADER}
w,matmul,1000x1000;1000x1000,fp16,0.402
w,relu,1000x1000,fp16,0
w,relu,1000x1000,fp16,0.041
w,relu,1000x1000,fp32,0.81
"""


def test_errors_and_coverage_by_hand(cli, write):
    hw = write(made_up_chip.PROFILE, "npu.toml")
    status, output, _ = cli("validate", write(BY_HAND, "t.csv"), "--hw", hw, "--json")
    result = json.loads(output)
    assert (status, [op["row"] for op in result["ops"]]) == (0, [1, 3, 4])
    assert [op["predicted_ms"] for op in result["ops"]] == pytest.approx([0.201, 0.041, 0.081])
    assert result["ops"][0]["interval_ms"] == pytest.approx([0.201 * 0.8, 0.201 * 8])
    figures = [result[key] for key in ("median_error", "total_error", "coverage")]
    assert figures == pytest.approx([0.5, 1 - 0.323 / 1.253, 2 / 3])
    [gap] = result["uncounted"]
    assert (result["complete"], "Skipped row 2" in gap["message"]) == (False, True)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("", None),
        ("w,relu,1000x1000,fp16,0\n", "skipped_row"),
        ("w,matmul,1000x1000;1000x1000,fp16,0.0001\n", "skipped_row"),
        ("w,wobble,1000x1000,fp16,0.041\n", "unknown_op"),
        ("w,relu,1000x10", "cut_off"),
    ],
)
def test_max_error_fails_unless_every_row_is_scored(cli, write, line, code):
    hw = write(made_up_chip.PROFILE, "npu.toml")
    text = f"{HEADER},output_shapes\nw,relu,1000x1000,fp16,0.041,\n"
    trace = write(text + line.replace("\n", ",1000x1000\n"), "t.csv")
    status, output, _ = cli("validate", trace, "--hw", hw, "--max-error", 0.3, "--json")
    result = json.loads(output)
    assert result["median_error"] < 0.3
    assert [gap["code"] for gap in result["uncounted"]] == ([code] if code else [])
    assert (status, result["complete"]) == ((1, False) if code else (0, True))


def test_a_table_of_only_bad_rows_is_bad_input(cli, write):
    trace = write(f"{HEADER}\nw,relu,1000x1000,fp16,0\n", "t.csv")
    status, _, error = cli("validate", trace, "--hw", "cpu", "--max-error", 0.3)
    assert (status, "t.csv: row 1: its time is 0" in error) == (2, True)


def test_max_error_fails_on_the_trace_of_another_chip(cli, write):
    trace = write(tracy(("Matmul", 20_000, [(32, 64), (64, 64), (32, 64)])), "t.csv")
    assert cli("validate", trace, "--hw", "tt-n150", "--max-error", 100)[0] == 0
    status, _, error = cli("validate", trace, "--hw", "ascend", "--max-error", 100)
    assert status != 0
    assert "wormhole" in error


def test_a_whole_model_takes_a_precision(tmp_path):
    narrow, model = {"weights": "bfp4_b"}, "zoo:resnet18"
    [usual], [row] = (
        placesim.validate(model, "tt-n150", total_ms=9, overrides=each).ops for each in ({}, narrow)
    )
    simulated = placesim.simulate(placesim.load(model), "tt-n150", overrides=narrow)
    assert usual.predicted_ms > row.predicted_ms == pytest.approx(simulated.latency_ms)
    placesim.fit(model, "tt-n150", tmp_path / "my.toml", total_ms=9, overrides=narrow)
    [fitted] = placesim.validate(model, tmp_path / "my.toml", total_ms=9, overrides=narrow).ops
    assert fitted.error < row.error
    with pytest.raises(placesim.PlacesimError, match="precision only to whole models"):
        placesim.validate(TIMINGS, "tt-n150", overrides=narrow)


@pytest.mark.parametrize("hw", ["cpu", "ane"])
def test_it_predicts_what_simulate_does(write, hw):
    trace = write(TIMINGS.read_text().replace("fp32", "fp32" if hw == "cpu" else "fp16"), "t.csv")
    simulated = placesim.simulate(placesim.load(trace), hw, policy=hw)
    predicted = placesim.validate(trace, hw).ops
    assert [op.predicted_ms for op in predicted] == pytest.approx(
        [op.duration_ms for op in simulated.ops]
    )
    whole = placesim.simulate(placesim.load(EXAMPLE), hw)
    [row] = placesim.validate(EXAMPLE, hw, total_ms=900).ops
    assert (row.predicted_ms, *row.interval_ms) == pytest.approx(
        (whole.latency_ms, *whole.interval_ms)
    )


def test_timings_far_from_the_profile_are_doubted(write):
    slow = write(table(40, scale=1000), "slow.csv")
    host, units, chip = placesim.validate(slow, "ane").warnings
    assert "add a column host" in host
    assert "Check their unit" in units
    assert "another chip" in chip


def test_the_page_the_plot_and_the_check(cli, write, tmp_path):
    trace = write(table(12).replace("workload", "name").replace("model", "[red]$x$\x1b"), "t.csv")
    hw = write(made_up_chip.PROFILE + 'name = "$a_$ <b>"', "npu.toml")
    plot = tmp_path / "plot.svg"
    status, page, error = cli("validate", trace, "--hw", hw, "--plot", plot, "--max-error", 0.01)
    assert (status, "is above 0.01" in error) == (1, True)
    assert all(part in page for part in ("Coverage", "[red]$x$\\x1b", "Predicted against measured"))
    assert "$a_$ &lt;b&gt;" in plot.read_text()
    assert cli("validate", trace, "--hw", hw, "--max-error", 0.9)[0] == 0
    assert cli("validate", trace, "--hw", hw, "--plot", tmp_path / "plot.bmp")[0] == 2
