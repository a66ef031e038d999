"""Tracy's ops_perf_results CSV."""

import json
import zipfile

import pytest
from hypothesis import given

import placesim
from helpers import damaged
from placesim.ir import MatmulDims
from tt import tracy

MATMUL = ("Matmul", 20_000, [(19, 768), (768, 3072), (19, 3072)], {"MATH FIDELITY": "HiFi4"})
ADD = (
    "BinaryNgDeviceOperation",
    3_000,
    [(19, 3072)] * 3,
    {"ATTRIBUTES": "{'binary_op_type': 'BinaryOpType::ADD'}"},
)
SIGNPOST = ("start", "", [], {"OP TYPE": "signpost"})
WINDOW = (
    "{'block_config': 'Conv2dBlockConfig(act_block_h_ntiles=2;act_block_w_ntiles=6)'; "
    "'input_tensor_shape': '{1; 96; 320; 64}'; 'memory_config': 'MemoryConfig(shard_spec=ShardSpec("
    "grid={[(x=0;y=0) - (x=4;y=3)]};shape={384; 128}))'; "
    "'sliding_window_config': 'SlidingWindowConfig("
    "batch_size=1; input_hw=(96;320); window_hw=(3;3); stride_hw=(2;2); padding=((1; 1); (1; 1)))'}"
)
SHARDED = {f"{side}_0_MEMORY": "DEV_1_L1_HEIGHT_SHARDED" for side in ("INPUT", "OUTPUT")}
CONV = (
    "Conv2dDeviceOperation",
    48_000,
    [(47700, 64), (576, 128), (7680, 128)],
    {"ATTRIBUTES": WINDOW, **SHARDED},
)
TRACE = tracy(SIGNPOST, MATMUL, ADD, CONV)


def on_device(number, row):
    return (*row[:3], row[3] | {"DEVICE ID": number})


def test_both_styles_of_column_and_a_spreadsheets_give_the_same_ops(load):
    old, new, saved = (
        load(tracy(MATMUL, ADD, CONV, **each))
        for each in ({}, {"padded": True}, {"delimiter": ";"})
    )
    assert old.ops == new.ops == saved.ops
    matmul, add, conv = new.ops
    assert (matmul.dims, add.operator) == (MatmulDims(batch=1, m=19, k=768, n=3072), "add")
    # Its first operand is the halo's output, which has more rows than the image.
    assert (conv.macs, conv.outputs[0].layout.shard_grid) == (48 * 160 * 576 * 128, (20, 1))


def test_a_trace_on_its_own_chip_keeps_its_times(load):
    result = placesim.simulate(load(TRACE), "tt-n300")
    assert (result.basis, result.latency_ms) == ("measured", pytest.approx(0.071))
    assert [op.duration_ms for op in result.ops] == pytest.approx([0.02, 0.003, 0.048])
    assert any("1 signpost row" in note for note in result.notes)


def test_a_what_if_scales_only_what_it_changes(load):
    graph = load(TRACE)
    result = placesim.simulate(graph, "tt-n150", pins={"conv": "LoFi"})
    assert [op.basis for op in result.ops] == ["measured", "measured", "fitted"]
    assert (result.basis, result.ops[0].duration_ms, result.ops[2].duration_ms < 0.048) == (
        "fitted",
        0.02,
        True,
    )
    # With the clock and the memory twice as fast, everything is.
    twice = {"rules.clock_ghz": 2, "devices.tensix.bandwidth_gb_per_s": 576}
    assert placesim.simulate(graph, "tt-n150", overrides=twice).latency_ms == pytest.approx(0.0355)


def test_times_hold_only_for_their_own_architecture(load, write):
    result = placesim.simulate(load(TRACE), "tt-p150")
    assert (result.basis, "another chip, wormhole" in result.warnings[0]) == ("fitted", True)
    assert "ignored" in placesim.simulate(load(TRACE), "ane").warnings[0]
    with pytest.raises(placesim.PlacesimError, match="timed on another chip: 'wormhole'"):
        placesim.validate(write(TRACE), "tt-p150")


@pytest.mark.parametrize(("cycles", "chip"), [(1000, "wormhole"), (1350, "blackhole"), (800, None)])
def test_an_older_file_tells_its_chip_by_its_clock(load, cycles, chip):
    clock = {
        "DEVICE FW START CYCLE": 7,
        "DEVICE FW END CYCLE": 7 + cycles,
        "DEVICE FW DURATION [ns]": 1000,
    }
    assert load(tracy((*ADD[:3], clock), arch=None)).recording.chip == chip


def test_devices_are_never_added(load, write):
    text = tracy(on_device(0, ADD), on_device(1, ADD), on_device(1, MATMUL), on_device(0, ADD))
    busiest, first = (placesim.simulate(load(text, model=each), "tt-n300") for each in (None, "0"))
    assert [busiest.latency_ms, first.latency_ms] == pytest.approx([0.023, 0.006])
    assert [op.row for op in placesim.validate(write(text), "tt-n300").ops] == [1, 2, 3, 4]
    with pytest.raises(placesim.PlacesimError, match="unknown device '7'"):
        load(text, model="7")


def test_a_prediction_reads_no_time(load, write):
    slower = tracy(
        SIGNPOST, *((code, 3 * time, *rest) for code, time, *rest in (MATMUL, ADD, CONV))
    )
    first, second = (placesim.validate(write(each), "tt-n150").ops for each in (TRACE, slower))
    assert [op.row for op in first] == [2, 3, 4]
    predicted = [op.predicted_ms for op in first]
    assert predicted == [op.predicted_ms for op in second]
    untimed = tracy(*((code, "", *rest) for code, _, *rest in (MATMUL, ADD, CONV)))
    assert [op.duration_ms for op in placesim.simulate(load(untimed), "tt-n150").ops] == predicted


def test_a_fit_learns_a_board_that_is_twice_as_slow(write, tmp_path):
    rows = [
        ("Matmul", 1, [(m, 1024), (1024, n), (m, n)])
        for m in (256, 512, 2048)
        for n in (512, 1024, 2048, 4096)
    ]
    predicted = placesim.validate(write(tracy(*((a, 10**6, c) for a, _, c in rows))), "tt-n150").ops
    rows = [
        (a, round(2e6 * op.predicted_ms), c) for (a, _, c), op in zip(rows, predicted, strict=True)
    ]
    placesim.fit(write(tracy(*rows[::2])), "tt-n150", mine := tmp_path / "mine.toml")
    assert placesim.validate(write(tracy(*rows[1::2])), mine).median_error < 0.05
    assert placesim.simulate(placesim.load(write(TRACE)), mine).basis == "measured"


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"DEVICE KERNEL DURATION [ns]": 10583 * 10**9}, "clocks were not in step"),
        ({"DEVICE KERNEL DURATION [ns]": -4}, "above zero"),
        ({"INPUT_0_Y": "many"}, "INPUT_0 is not four sizes"),
        ({"OUTPUT_0_DATATYPE": "FLOAT7"}, "OUTPUT_0: unknown DATATYPE 'FLOAT7'"),
        ({"OP CODE": "Conv2d"}, "no sliding_window_config"),
    ],
)
def test_a_bad_row_is_named(load, cells, cause):
    [gap] = load(tracy(MATMUL, (*ADD[:3], cells))).uncounted
    assert (gap.code, "row 2" in gap.message, cause in gap.message) == ("skipped_row", True, True)


def test_a_row_that_is_cut_off_is_no_kernel(load):
    graph = load(TRACE[:-60])
    assert (len(graph.ops), "cut off in row 4" in graph.uncounted[0].message) == (2, True)


@pytest.mark.parametrize(("code", "complete"), [("(torch) conv2d", False), ("(torch) numel", True)])
def test_arithmetic_that_fell_back_to_the_host_is_not_counted(load, code, complete):
    graph = load(tracy(MATMUL, (code, "", [], {"OP TYPE": "python_fallback"})))
    assert placesim.simulate(graph, "tt-n150").complete == complete


def test_repeated_passes_are_pointed_out(load):
    one = [("Unary", 1000, [(32, 32 * n)] * 2) for n in range(1, 10)]
    assert "3 times over" in load(tracy(*one * 3)).warnings[0]


@pytest.mark.parametrize(("delimiter", "mark"), [(",", ","), (";", "."), ("\t", " ")])
def test_thousands_separators(load, delimiter, mark):
    cells = {"DEVICE KERNEL DURATION [ns]": f"3{mark}000", "OUTPUT_0_X": f"3{mark}072"}
    assert load(tracy((*ADD[:3], ADD[3] | cells), delimiter=delimiter)).ops == load(tracy(ADD)).ops


def test_a_zipped_trace(load, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "input.zip", "w") as archive:
        archive.writestr("reports/ops_perf_results.csv", TRACE)
    assert placesim.load(path) == load(TRACE)


def test_a_plan_keeps_the_times(load, tmp_path):
    placesim.save(graph := load(TRACE), tmp_path / "plan.json")
    assert placesim.load(tmp_path / "plan.json") == graph


@given(damaged(TRACE))
def test_a_damaged_trace_gives_a_result_or_an_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "trace.csv"
    path.write_text(text)
    try:
        found = placesim.tile(placesim.load(path), "tt-n150").to_dict()
    except placesim.PlacesimError as error:
        found = {"error": str(error)}
    assert found.get("ops") or "trace" in found["error"]
    json.dumps(found, allow_nan=False)


def test_shards_of_any_rank_are_shards(load):
    place = {f"{side}_0_MEMORY": "DEV_0_L1_ND_SHARDED" for side in ("INPUT", "OUTPUT")}
    [op] = load(tracy(("UnaryDeviceOperation", 5000, [(2040, 1024)] * 2, place))).ops
    assert {(t.layout.memory, t.layout.sharding) for t in op.inputs + op.outputs} == {
        ("l1", "block_sharded")
    }


@pytest.mark.parametrize(
    ("cells", "grid"),
    [
        ({"AVAILABLE WORKER CORE COUNT": 72}, (8, 9)),
        ({"ATTRIBUTES": "{'worker_grid': '{[(x=0;y=0) - (x=4;y=3)]}'}", "CORE COUNT": 20}, (5, 4)),
        ({"ATTRIBUTES": "{'worker_grid': '{[0-0 - 12-9]}'}"}, (13, 10)),
        ({"CORE COUNT": 8}, ()),  # One kernel's cores say nothing of how many there were.
    ],
)
def test_the_grid_that_the_run_had(load, cells, grid):
    graph = load(tracy((*ADD[:3], cells)))
    assert tuple(graph.recording.setup.values()) == grid


def test_a_destination_is_no_operand(load):
    [op] = load(tracy(("BinaryNgDeviceOperation", 3000, [(19, 3072)] * 4))).ops
    assert len(op.inputs) == 2


def test_an_old_files_permute_loses_its_padding(load):
    cells = {
        "ATTRIBUTES": "{'dims': 'SmallVector([0; 2; 1; 3])'}",
        "INPUT_0_Z": 7,
        "OUTPUT_0_Z": 19,
    }
    [op] = load(tracy(("PermuteDeviceOperation", 3000, [(32, 64)] * 2, cells))).ops
    assert (op.inputs[0].shape, op.outputs[0].shape) == ((1, 7, 19, 64), (1, 19, 7, 64))
