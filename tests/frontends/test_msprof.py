"""CANN's kernel_details.csv and op_summary*.csv."""

import json

import pytest
from hypothesis import given

import placesim
from cann import OP_SUMMARY, row, trace
from helpers import damaged, source
from placesim import PlacesimError
from placesim.frontends import plan
from placesim.frontends.cann import msprof

CUBE = {"core": "AI_CORE", "blocks": 24}
# Compute covers 0-20, 30-40 and 95-100 us, and communication 35-75 us.
ROWS = (
    row("MatMulV3", 0, 20.0, "512,256;1024,256", "512,1024", **CUBE),
    row("Add", 30, 10.0, "512,1024;1024", "512,1024"),
    row("hcom_allReduce_", 35, 40.0, core="HCCL"),
    row("TransData", 95, 5.0, "512,1024", "64,32,16,16:FLOAT16:FRACTAL_NZ"),
)
TRACE = trace(*ROWS)


def counted(cores, mhz):
    counters = {"aicore_time(us)": 10, "aic_total_cycles": 10 * mhz * cores, "aiv_total_cycles": 0}
    product = "1024,1024;1024,1024", "1024,1024", "AI_CORE"
    return trace(row("MatMulV2", 0, 12.0, *product, blocks=cores, **counters))


def test_a_replay_keeps_communication_and_idle_time_apart(cli, write):
    result = json.loads(cli("simulate", write(TRACE), "--hw", "ascend", "--json")[1])
    assert (result["basis"], result["latency_ms"]) == ("measured", pytest.approx(0.035))
    assert [op["device"] for op in result["ops"]] == ["cube", "vector", "vector"]
    parts = {"compute": 35, "communication": 35, "overlapped": 5, "idle": 30, "elapsed": 100}
    assert result["activity"] == pytest.approx({f"{k}_ms": us / 1e3 for k, us in parts.items()})
    assert result["conversions"][0]["share_pct"] == pytest.approx(100 * 5 / 35)


@pytest.mark.parametrize(
    "text",
    [
        trace(*ROWS, header=OP_SUMMARY).replace("HCCL", "COMMUNICATION"),
        TRACE.replace("ND", "FORMAT_ND").replace("FLOAT16", "DT_FLOAT16"),
        TRACE.replace("FRACTAL_NZ", "FRACTAL_NZ:1"),
        "\ufeffProfile of step 3\n\n" + TRACE.replace("\n", "\r\n"),
        trace(*ROWS, delimiter=";").replace(".0", ",0"),
        trace(*ROWS, delimiter="\t"),
    ],
)
def test_variants_of_the_file_read_alike(load, text):
    assert load(text) == load(TRACE)


@pytest.mark.parametrize(
    "inside", ["ASCEND_PROFILER_OUTPUT/kernel_details.csv", "op_summary_20260101.csv"]
)
def test_a_profilers_folder_stands_for_its_trace(write, tmp_path, inside):
    write(TRACE, inside)
    assert len(placesim.load(tmp_path).ops) == 3


def test_a_summary_points_to_the_trace(load):
    with pytest.raises(PlacesimError, match=r"Give kernel_details\.csv"):
        load("OP Type,Core Type,Count,Total Time(us)\nAdd,AI_VECTOR_CORE,2,3.5\n")


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "macs"),
    [
        ("MatMulV2", "30,20;30,40", "20,40", 20 * 30 * 40),
        ("BatchMatMulV2", "6,20,30;6,40,30", "6,20,40", 6 * 20 * 30 * 40),
        ("MatMul", "2,4,16,16:FLOAT16:FRACTAL_NZ;32,48", "64,48", 64 * 32 * 48),
        (
            "Conv2D",
            "2,4,8,8,8:FLOAT:NC1HWC0;36,4,16,8:FLOAT:FRACTAL_Z",
            "2,8,8,8,8:FLOAT:NC1HWC0",
            2 * 8 * 8 * 64 * 32 * 9,
        ),
    ],
)
def test_a_products_sizes_follow_from_its_shapes(load, op_type, inputs, output, macs):
    assert load(trace(row(op_type, 0, 9.0, inputs, output, **CUBE))).ops[0].macs == macs


def test_a_kernel_on_the_ai_cpu_is_an_island(load):
    text = trace(*ROWS, row("Cumsum", 200, 40.0, "64:INT64", "64:INT64", core="AI_CPU"))
    [island] = placesim.simulate(load(text), "ascend").islands
    assert (island.device, island.duration_ms) == ("aicpu", pytest.approx(0.04))
    assert "int32" in island.rewrite


def test_rows_count_every_record_and_predictions_read_no_time(write):
    first, slower = (
        placesim.validate(write(text), "ascend").ops
        for text in (TRACE, TRACE.replace(",20.0,", ",80.0,"))
    )
    assert [(each.row, each.measured_ms) for each in first] == [(1, 0.02), (2, 0.01), (4, 0.005)]
    assert [each.predicted_ms for each in first] == [each.predicted_ms for each in slower]


@pytest.mark.parametrize(
    ("cores", "mhz", "hw", "basis"),
    [
        (20, 1800, "ascend-910b3", "measured"),
        (20, 1800, "ascend-910b2", "fitted"),
        (20, 1650, "ascend-910b2", "measured"),
        (20, 1650, "ascend-950pr", "fitted"),
    ],
)
def test_times_hold_on_the_chip_that_the_counters_show(load, cores, mhz, hw, basis):
    assert placesim.simulate(load(counted(cores, mhz)), hw).basis == basis


def test_the_first_910_is_known_by_its_cores(load):
    graph = load(trace(row("Add", 0, 9.0, "64,64;64,64", "64,64", "AI_CORE", blocks=30)))
    bases = [placesim.simulate(graph, hw).basis for hw in ("ascend-910a", "ascend")]
    assert bases == ["measured", "fitted"]


@pytest.mark.parametrize(
    ("core", "blocks", "chip"),
    [
        ("AI_VECTOR_CORE", (48, 1), "ascend-a2"),
        ("AI_VECTOR_CORE", (56, 1), "ascend-950"),
        ("AI_VECTOR_CORE", (2, 1), None),
        ("AI_CORE", (8, 1), "ascend-310p"),
        ("AI_CORE", (32, 48), None),
        ("AI_CORE", (2, 1), None),
    ],
)
def test_without_counters_only_kernels_that_fill_the_chip_tell_its_design(load, core, blocks, chip):
    rows = (row("Abs", 0, 9.0, "64,64", "64,64", core, blocks=each) for each in blocks)
    assert load(trace(*rows)).recording.chip == chip


def test_a_what_if_scales_the_measured_time(load):
    large = row("MatMulV2", 0, 5000.0, "8192,8192;8192,8192", "8192,8192", **CUBE)
    result = placesim.simulate(load(trace(large)), "ascend", overrides={"rules.clock_ghz": 0.9})
    assert result.latency_ms == pytest.approx(10, rel=0.1)


def test_a_trace_without_shapes_is_replayed_but_not_fitted(cli, write, tmp_path):
    path = write(trace(*ROWS, has_shapes=False))
    result = placesim.simulate(placesim.load(path), "ascend")
    assert (result.basis, result.latency_ms) == ("measured", pytest.approx(0.035))
    for command in (("fit", "-o", tmp_path / "o.toml"), ("validate",)):
        status, _, error = cli(*command, path, "--hw", "ascend")
        assert (status, "profiler_level=Level1" in error) == (2, True)


def test_a_fit_learns_a_slower_chip_and_keeps_the_placement(write, tmp_path):
    shapes = [f"{2**n},4096" for n in range(8, 15)]
    usual = placesim.validate(write(trace(*(row("Abs", 0, 999, s, s) for s in shapes))), "ascend")
    pairs = zip(shapes, usual.ops, strict=True)
    path = write(trace(*(row("Abs", 0, 3000 * op.predicted_ms, s, s) for s, op in pairs)))
    placesim.fit(path, "ascend", tmp_path / "mine.toml")
    assert placesim.validate(path, tmp_path / "mine.toml").median_error < 0.1
    assert placesim.simulate(placesim.load("zoo:resnet18"), tmp_path / "mine.toml").islands == ()


def test_a_bad_row_is_named(load):
    graph = load(TRACE.replace(",10.0,", ",ten,"))
    assert (len(graph.ops), "row 2" in graph.uncounted[0].message) == (2, True)


@pytest.mark.parametrize(("name", "gaps"), [("Total", []), ("", ["skipped_row"])])
def test_a_spreadsheets_total_is_no_kernel(load, name, gaps):
    graph = load(f"{TRACE}{name},,,,75.0,,,,,,,\n")
    assert (len(graph.ops), [gap.code for gap in graph.uncounted]) == (3, gaps)


@given(damaged(TRACE))
def test_a_damaged_trace_is_read_or_refused(text):
    try:
        graph = msprof.read(source(text)).graph()
    except PlacesimError:
        return
    for hw in ("ascend", "ane") if graph.has_shapes else ("ascend",):
        json.dumps(placesim.simulate(graph, hw).to_dict(), allow_nan=False)
    assert plan.read(source(plan.write(graph))) == graph


def test_averaged_times_are_of_calls_in_a_loop_with_cold_weights(load):
    [op] = load(
        "Accelerator Core,Input Shapes,Input Data Types,Output Shapes,Output Data Types,"
        'Average Duration(us)\nAI_CORE,"8,256;512,256",DT_BF16;DT_BF16,"8,512",DT_BF16,5.2\n'
    ).ops
    assert (op.kind, op.attrs["in_a_loop"], op.attrs["reuse_bytes"]) == ("matmul", True, (0, -1))


@pytest.mark.parametrize("op_type", ["DSARandomUniform", "AnyName"])
def test_a_dsa_rows_block_dim_is_no_vector_core(write, op_type):
    rows = (row(op_type, 0, 50.0, "2", "4096,4096", core="DSA_SQE", blocks=n) for n in (1, 48))
    one, many = (placesim.validate(write(trace(*ROWS, each)), "ascend").ops[-1] for each in rows)
    assert (one.kind, one.predicted_ms) == ("fill", many.predicted_ms)


@pytest.mark.parametrize("cores", [("DSA_SQE", "AI_VECTOR_CORE"), ("AI_VECTOR_CORE", "DSA_SQE")])
def test_one_op_type_on_the_dsa_and_on_a_vector_core_is_two_kernels(load, cores):
    rows = (row("DropOutGenMask", 0, 50.0, "2", "4096,4096", core=core) for core in cores)
    variants = [op.attrs.get("variant") for op in load(trace(*rows)).ops]
    assert dict(zip(cores, variants, strict=True)) == {"DSA_SQE": "dsa", "AI_VECTOR_CORE": None}


def test_a_pools_window_is_read_from_its_mask(load):
    image = "32,16,20,20,16:FLOAT16:NC1HWC0"
    mask = "32,16,169,26,16:UINT16:NC1HWC0"
    [op] = load(trace(row("MaxPoolWithArgmax", 0, 9.0, image, f"{image};{mask}", **CUBE))).ops
    assert op.attrs["kernel_sizes"] == (13, 13)


def test_a_pool_without_a_mask_has_the_window_that_its_shapes_need(write):
    pools = (row("AvgPoolV2", 0, 900.0, "64,256,56,56", f"64,256,{n},{n}") for n in (28, 1))
    graphs = (placesim.load(write(trace(each))) for each in pools)
    kernels = (placesim.simulate(each, "ascend").run.program.kernels[0] for each in graphs)
    assert [each.launch.op.get_count("window_elements") for each in kernels] == [2 * 2, 56 * 56]


EXPERTS = row("GroupedMatmul", 200, 80.0, "96,2048;128,2048,1536", "96,1536", **CUBE)


def test_a_row_that_hides_its_slice_is_reported_and_not_scored(write):
    report = placesim.validate(write(trace(*ROWS, EXPERTS)), "ascend")
    [gap] = report.uncounted
    assert ([each.row for each in report.ops], report.complete) == ([1, 2, 4], False)
    assert "row 5: it lists a whole pool" in gap.message


def test_such_a_row_replays_whole_but_is_only_a_bound_on_another_chip(load):
    graph = load(trace(*ROWS, EXPERTS))
    own, other = (placesim.simulate(graph, hw) for hw in ("ascend", "ascend-950pr"))
    assert (own.complete, own.basis, other.complete) == (True, "measured", False)
    assert placesim.simulate(graph, "ascend-950pr", pins={"GroupedMatmul": "0.05ms"}).complete


def test_weights_stay_in_the_l2_only_if_the_whole_run_does(load):
    small, with_pool = (
        placesim.simulate(load(trace(*rows)), "ascend").run.program.kernels[0].counters
        for rows in (ROWS, (*ROWS, EXPERTS))
    )
    assert (small.hbm_read_bytes, with_pool.hbm_read_bytes) == (0, (512 + 1024) * 256 * 2)


def test_a_custom_kernel_is_in_no_overall_error(write):
    custom = row("my_triton_kernel", 200, 5000.0, "64", "64")
    without, report = (
        placesim.validate(write(trace(*ROWS, *more)), "ascend") for more in ((), [custom])
    )
    assert (report.total_error, report.complete) == (pytest.approx(without.total_error), False)
