"""A sweep's rows are what `simulate` gives, wherever they run and however often it is stopped."""

import csv
import io
import json
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import placesim
from helpers import EXAMPLE, ROOT
from placesim import PlacesimError, Scenario
from placesim.api.sweep import outcomes
from placesim.lowering.driver import Lowering
from placesim.report import layout
from placesim.report.sweep import page
from placesim.results import sweep
from placesim.targets import load_target

BASE = Scenario(placesim.load(EXAMPLE), "ane")
GRID = {
    "batch": [1, 2, 0],
    "devices.ane.bandwidth_gb_per_s": [30, 60.5],
    "weights": ["fp16", "int8"],
}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def is_as_simulated(base, row, keys):
    result = base.set({key: row[key] for key in keys}).simulate()
    figures = [row[key] for key in ("latency_ms", "low_ms", "high_ms", "fallback_pct")]
    expected = [result.latency_ms, *result.interval_ms, result.fallback_pct]
    facts = (result.basis, result.fits, result.memory[0].peak_bytes)
    return (
        figures == pytest.approx(expected)
        and (row["basis"], row["fits"], row["peak_bytes"]) == facts
    )


@pytest.mark.parametrize("hw", ["ane", "tt-n150", "ascend", "cpu"])
def test_a_change_of_any_rate_lowers_nothing_again_and_equals_a_simulation(hw, monkeypatch):
    target = load_target(hw)
    rates = {
        key: not figure.value
        if isinstance(figure.value, bool)
        else type(figure.value)(figure.value * 1.5)
        for key, figure in target.profile.figures.items()
        if target.options.is_rate(key) and not key.endswith(".low")
    }
    evaluator, runs = outcomes.Evaluator(BASE.set(hw=hw)), []
    lower = Lowering.lower
    monkeypatch.setattr(Lowering, "lower", lambda *given: runs.append(1) or lower(*given))
    found = {key: evaluator.evaluate({key: value}) for key, value in rates.items()}
    assert (len(runs), len(rates) >= 8) == (1, True)
    for key, outcome in found.items():
        row = {key: rates[key]} | {name: getattr(outcome, name) for name in outcome.__slots__}
        assert (
            "follows from" in outcome.error
            if outcome.error
            else is_as_simulated(evaluator.base, row, [key])
        )


@pytest.mark.parametrize(
    ("hw", "vary"),
    [
        ("ane", {"memories.ane_sram.capacity_bytes": [2**19, 2**23], "runtime.switch_ms": [0, 1]}),
        ("ane", {"runtime.concurrent": [True, False], "devices.cpu.bandwidth_gb_per_s": [5]}),
        ("ane", {"pin:relu": ["cpu", "gpu"], "compute-units": ["all"], "hw": ["ane", "apple-m1"]}),
        ("ascend", {"rules.mode": ["graph", "eager"], "rules.clock_ghz": [0.2, 3]}),
        ("tt-n150", {"rules.grid": ["4x4", "8x8"], "fidelity": ["LoFi"], "rules.clock_ghz": [2]}),
    ],
)
def test_rows_that_change_the_kernels_equal_a_simulation(hw, vary):
    base = BASE.set(hw=hw)
    assert all(is_as_simulated(base, row, vary) for row in placesim.sweep(base, vary).rows)


def test_a_failing_scenario_is_a_row(cli, tmp_path):
    out, plot = tmp_path / "rows.csv", tmp_path / "front.png"
    flags = ("--vary", "batch=1,0,2", "-o", out, "--plot", plot, "--json")
    status, output, progress = cli("sweep", EXAMPLE, "--hw", "ane", *flags)
    rows = table(out)
    assert (status, [bool(row["error"]) for row in rows]) == (0, [False, True, False])
    assert float(rows[2]["latency_ms"]) == json.loads(output)["rows"][2]["latency_ms"]
    assert json.loads(output)["warnings"][0].startswith("1 of 3 scenarios failed")
    assert ("100%" in progress, plot.read_bytes()[1:4]) == (True, b"PNG")


def test_processes_give_the_same_rows(tmp_path):
    here, there = tmp_path / "here.csv", tmp_path / "there.csv"
    assert placesim.sweep(BASE, GRID, output=here) == placesim.sweep(
        BASE, GRID, output=there, jobs=2
    )
    assert here.read_text() == there.read_text()


def test_a_dask_cluster_gives_the_same_rows(cli):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **loopback) as cluster:
        with distributed.Client(cluster) as client:
            assert placesim.sweep(BASE, GRID, dask=client) == placesim.sweep(BASE, GRID)
            assert client.status == "running"
        command = ("sweep", EXAMPLE, "--hw", "ane", "--vary", "batch=1,2", "--json")
        assert cli(*command, "--dask", cluster.scheduler_address)[1] == cli(*command)[1]


def test_without_dask_it_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(PlacesimError, match=r"pip install '\.\[dask\]'"):
        placesim.sweep(BASE, GRID, dask="local")


def test_a_stopped_sweep_keeps_its_rows_and_resumes(cli, monkeypatch, tmp_path):
    out, outcome, asked = tmp_path / "rows.csv", outcomes.Evaluator.evaluate, []

    def stopping(self, settings):
        asked.append(settings["batch"])
        if len(asked) == 3:
            raise KeyboardInterrupt
        return outcome(self, settings)

    command = ("sweep", EXAMPLE, "--hw", "ane", "--vary", "batch=1,2,3,4", "-o")
    cli(*command, tmp_path / "whole.csv")
    monkeypatch.setattr(outcomes.Evaluator, "evaluate", stopping)
    status, _, error = cli(*command, out)
    assert (status, "resumes from" in error, len(table(out))) == (130, True, 2)
    assert "2 of them from the file" in cli(*command, out)[1]
    assert (asked, out.read_text()) == ([1, 2, 3, 3, 4], (tmp_path / "whole.csv").read_text())


def test_only_whole_rows_of_the_same_model_and_chip_are_reused(write, tmp_path):
    out, vary = tmp_path / "rows.csv", {"batch": [1, 2, 3]}
    chip = write('format_version = 1\nextends = "apple-m4"\n', "chip.toml")
    first = placesim.sweep(BASE.set(hw=chip), vary, output=out)
    out.write_text(out.read_text()[:-9])
    again = placesim.sweep(BASE.set(hw=chip), vary, output=out)
    assert (again.resumed, again.rows) == (2, first.rows)
    assert placesim.sweep(BASE.set(hw=chip), {"batch": [3, 9]}, output=out).resumed == 1
    chip.write_text(chip.read_text() + "runtime.switch_ms = 1\n")
    for other in (BASE.set(hw=chip), Scenario(placesim.load("zoo:resnet18"), chip)):
        found = placesim.sweep(other, vary, output=out)
        assert (found.resumed, "also keeps" in found.warnings[0]) == (0, True)


def test_an_open_dimension_may_be_given_only_as_varied(cli, write):
    text = """func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
      %0 = stablehlo.tanh %x : tensor<?x8xf32>
      return %0 : tensor<?x8xf32>
    }"""
    output = cli(
        "sweep", write(text, "m.mlir"), "--hw", "cpu", "--vary", "batch=0,1,100", "--json"
    )[1]
    # An input and an output, of eight fp32 values an item.
    assert [row["peak_bytes"] for row in json.loads(output)["rows"]] == [None, 64, 6400]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5), st.booleans()), max_size=12))
def test_the_front_is_what_nothing_beats(points):
    rows = [dict(zip(("latency_ms", "peak_bytes", "fits"), each, strict=True)) for each in points]
    unbeaten = [
        fits and not any(f and a <= ms and b <= size and (a, b) != (ms, size) for a, b, f in points)
        for ms, size, fits in points
    ]
    assert sweep.mark_pareto_front(rows) == unbeaten


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to vary"),
        (["--vary", "bacth=1"], "Did you mean 'batch'"),
        (["--vary", "batch=1,,2"], "a value is empty"),
        (["--vary", "batch=1", "--plot", "x.gif"], "must end in"),
        (["--vary", "batch=1", "-o", EXAMPLE], "also needs that file"),
        (["--vary", "batch=1", "-o", ROOT / "no/rows.csv"], "cannot be written"),
        ([f"--vary={key}={','.join(map(str, range(400)))}" for key in ("batch", "seq")], "limit"),
    ],
)
def test_bad_usage(cli, flags, message):
    status, output, error = cli("sweep", EXAMPLE, "--hw", "ane", *flags)
    assert (status, output, error.count("\n"), message in error) == (2, "", 1, True)


def test_a_rows_warning_is_kept_and_resumed(tmp_path):
    vary, out = {"hw": ["ane", "tt-n150"], "fidelity": ["LoFi"]}, tmp_path / "rows.csv"
    first, again = (placesim.sweep(BASE, vary, output=out) for _ in range(2))
    assert first.warnings[0].startswith("In 1 scenario: --set fidelity is ignored")
    assert (again.resumed, again.rows, again.warnings) == (2, first.rows, first.warnings)


def resave(path, edit=lambda rows: rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(edit(list(csv.reader(path.read_text().splitlines()))))
    path.write_bytes(text.getvalue().encode(encoding))


@pytest.mark.parametrize(
    ("base", "vary"),
    [
        (BASE, {"batch": [7]}),
        (BASE, {"weights": ["int8"]}),
        (BASE.set(hw="cpu"), {"batch": [1]}),
        (Scenario(placesim.load("zoo:resnet18"), "ane"), {"batch": [1]}),
    ],
)
def test_the_rows_of_another_sweep_stay_and_can_still_be_resumed(tmp_path, base, vary):
    out = tmp_path / "rows.csv"
    placesim.sweep(BASE, {"batch": [1, 0, 2]}, output=out)
    before = table(out)
    assert len(placesim.sweep(base, vary, output=out).rows) == 1
    after = table(out)
    assert [{key: row[key] for key in before[0]} for row in after[:3]] == before
    assert len({row["scenario"] for row in after}) == len(after) == 4
    assert placesim.sweep(BASE, {"batch": [1, 2]}, output=out).resumed == 2


def test_a_users_cells_stay_when_the_grid_shrinks_and_grows(tmp_path):
    out = tmp_path / "rows.csv"
    placesim.sweep(BASE, {"batch": [1, 2, 0]}, output=out)
    resave(
        out,
        lambda rows: [
            ["note", *rows[0], "note"],
            *([f"a{row[0]}", *row, f"b{row[0]}", "two\nlines"] for row in rows[1:]),
            ["total"],
        ],
    )
    assert placesim.sweep(BASE, {"batch": [2]}, output=out).resumed == 1
    assert placesim.sweep(BASE, {"batch": [1, 2, 0, 4]}, output=out).resumed == 2
    assert [[*row[:2], *row[-2:]] for row in csv.reader(io.StringIO(out.read_text()))] == [
        ["note", "batch", "note", ""],
        ["total", "", "", ""],
        *([f"a{batch}", batch, f"b{batch}", "two\nlines"] for batch in "120"),
        ["", "4", "", ""],
    ]


@pytest.mark.parametrize(
    ("encoding", "delimiter", "point"),
    [("utf-8-sig", ",", "."), ("cp1252", ";", ","), ("utf-16", "\t", "."), ("gbk", ",", ".")],
)
def test_a_file_that_a_spreadsheet_saved_resumes(tmp_path, encoding, delimiter, point):
    def shown(cell):
        if cell.replace(".", "").isdigit():
            return f"{float(cell):.15g}".replace(".", point)
        return cell.upper() if cell in ("true", "false") else cell

    out = tmp_path / "rows.csv"
    first = placesim.sweep(BASE, {"batch": [1, 2, 3]}, output=out)
    resave(
        out,
        lambda rows: [[*map(shown, row), "été"] for row in (rows[0], *reversed(rows[1:]))],
        encoding,
        delimiter=delimiter,
    )
    again = placesim.sweep(BASE, {"batch": [1, 2]}, output=out)
    assert (again.resumed, again.rows) == (2, tuple(map(pytest.approx, first.rows[:2])))
    rows = list(csv.DictReader(out.read_text(encoding.replace("16", "8-sig")).splitlines()))
    assert {row["batch"]: (float(row["latency_ms"]), row["été"]) for row in rows} == {
        str(row["batch"]): (pytest.approx(row["latency_ms"]), "été") for row in first.rows
    }


def test_a_rounded_figure_is_simulated_again(tmp_path):
    out = tmp_path / "rows.csv"
    first = placesim.sweep(BASE, {"batch": [1]}, output=out)
    resave(out, lambda rows: [rows[0], ["1", f"{float(rows[1][1]):.1f}", *rows[1][2:]]])
    assert (placesim.sweep(BASE, {"batch": [1]}, output=out), len(table(out))) == (first, 1)


def test_a_row_from_before_the_column_complete_is_simulated_again(tmp_path):
    out = tmp_path / "rows.csv"
    first = placesim.sweep(BASE, {"batch": [1]}, output=out)
    row_id = table(out)[0]["id"].partition("-")[0]
    out.write_text(
        "batch,latency_ms,low_ms,high_ms,basis,fits,peak_bytes,fallback_pct,warning,error,pareto,"
        f"id,complete\n1,0.5,0.4,0.6,fitted,true,100,0.0,,,true,{row_id},ask Kim\n"
    )
    assert placesim.sweep(BASE, {"batch": [1]}, output=out) == first
    assert [(row["complete"], row["complete (yours)"]) for row in table(out)] == [
        ("true", "ask Kim")
    ]


def test_rows_that_another_sweep_adds_meanwhile_stay(tmp_path):
    out = tmp_path / "rows.csv"

    def meanwhile(*_):
        placesim.sweep(BASE, {"batch": [9]}, output=out)

    placesim.sweep(BASE, {"batch": [1, 2]}, output=out, progress=meanwhile)
    assert sorted(row["batch"] for row in table(out)) == ["1", "2", "9"]


def test_a_file_whose_rows_cannot_be_told_apart_is_refused(tmp_path):
    out = tmp_path / "rows.csv"
    placesim.sweep(BASE, {"batch": [1]}, output=out)
    out.write_text(text := out.read_text() + '"an open quote\n2,3\n')
    with pytest.raises(PlacesimError, match=r"rows\.csv: line 4: not valid CSV"):
        placesim.sweep(BASE, {"batch": [1]}, output=out)
    assert out.read_text() == text


def test_an_incomplete_row_is_a_lower_bound_and_is_resumed_as_one(tmp_path):
    base, out = Scenario(replace(BASE.graph, cut_off=True), "ane"), tmp_path / "rows.csv"
    first, again = (placesim.sweep(base, {"weights": ["int8"]}, output=out) for _ in range(2))
    assert (again.resumed, again.rows, table(out)[0]["complete"]) == (1, first.rows, "false")
    assert "int8 at least" in " ".join(layout.as_string(page(again), 100).split())


def test_an_incomplete_row_is_never_among_the_best():
    swept = placesim.sweep(BASE, {"batch": [1]})
    whole = {**swept.rows[0], "batch": "whole", "fits": False, "pareto": False}
    partial = {**whole, "batch": "partial", "latency_ms": 1e-6, "fits": None, "complete": False}
    shown = layout.as_string(page(replace(swept, rows=(*[partial] * 40, whole))), 100)
    assert ("whole" in shown, "partial" in shown, "40 scenarios" in shown) == (True, False, True)


def test_an_error_that_only_looks_like_a_missing_size_is_not_retried(cli, monkeypatch):
    loads = []

    def load(*_, **given):
        loads.append(given)
        raise PlacesimError("op 'batch=N' is damaged")

    monkeypatch.setattr(placesim, "load", load)
    status, _, error = cli("sweep", EXAMPLE, "--hw", "cpu", "--vary", "batch=1,2")
    assert (status, "is damaged" in error, len(loads)) == (2, True, 1)
