import json

import pytest

import made_up_chip
import placesim
from helpers import EXAMPLE, ROOT
from made_up_chip import HEADER, table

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
    assert "At row 2" in result["warnings"][0]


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
