"""Tables, logs and traces that lack rows, or that end within one."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import placesim
from cann import row, trace
from helpers import compute_plan, mil, t
from placesim import PlacesimError
from tests.frontends import test_aten_tables as aten
from tests.frontends import test_msprof, test_traces, test_tracy
from tests.frontends import test_tenstorrent_files as tt_torch

COUNTED = [("op", "count", "args"), *((op, 12, args) for op, _, args in aten.ROWS)]
COUNTERS = {"aicore_time(us)": 90.25, "aic_mac_ratio": 0.125}
WHOLE = {
    "tracy": test_tracy.TRACE,
    "cann": test_msprof.TRACE,
    "cann with counters": trace(
        *(row("Abs", at, 9.0, "64,64", "64,64", **COUNTERS) for at in (0, 10, 20))
    ),
    "op log": aten.LOG,
    "csv": aten.delimited(COUNTED),
    "csv with a model": aten.delimited([aten.HEADER, *aten.ROWS]),
    "tsv without a header": aten.delimited(aten.ROWS, "\t"),
    "paste": aten.PASTE + "\n",
    "json lines": "".join(f"{json.dumps(each)}\n" for each in aten.RECORDS),
    "tt-torch": tt_torch.table() + tt_torch.table().splitlines(keepends=True)[-1],
    "timings": test_traces.TABLE + "add,4x4;4x4,,fp16,0.125\n",
    "onnxruntime": json.dumps(test_traces.EVENTS[:3], indent=0) + "\n",
}
# A cut within a row's last cell cannot be seen where that cell is a number or a bare word.
ENDS_WITH_A_PLAIN_CELL = ("tracy", "cann", "cann with counters", "timings")


def work(graph):
    return [(op.type, op.flops, op.read_bytes, op.written_bytes) for op in graph.ops]


@pytest.mark.parametrize("kind", WHOLE)
def test_a_whole_file_needs_no_final_newline(load, kind):
    whole, bare = load(WHOLE[kind]), load(WHOLE[kind].rstrip())
    assert (work(bare), bare.uncounted, whole.uncounted) == (work(whole), (), ())


@pytest.mark.parametrize("kind", WHOLE)
def test_a_cut_file_is_refused_or_incomplete_or_ends_on_a_whole_row(load, kind):
    text = WHOLE[kind]
    whole = work(load(text))

    @given(st.integers(0, len(text)))
    def check(end):
        try:
            graph = load(text[:end])
        except PlacesimError:
            return
        if placesim.inspect(graph).complete:
            lost = text[end:].partition("\n")[0].strip(" |\r")
            is_between_rows = not lost or not text[:end].rpartition("\n")[2].strip(" |")
            assert is_between_rows or (kind in ENDS_WITH_A_PLAIN_CELL and "," not in lost)
            assert work(graph) == whole[: len(graph.ops)]

    check()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("kind", "lost", "hw"),
    [
        ("tracy", 60, "tt-n150"),
        ("cann with counters", 8, "ascend"),
        ("op log", 9, "cpu"),
        ("csv", 9, "cpu"),
        ("json lines", 9, "cpu"),
        ("tt-torch", 9, "tt-n150"),
        ("timings", 9, "cpu"),
    ],
)
def test_a_cut_file_passes_no_check(cli, write, pack, kind, lost, hw):
    check = ("--hw", hw, "--max-ms", 1000, "--json")
    data = WHOLE[kind].encode()
    assert cli("simulate", write(pack(data), "whole"), *check)[0] == 0
    status, output, _ = cli("simulate", write(pack(data[:-lost]), "cut"), *check)
    assert (status, [gap["code"] for gap in json.loads(output)["uncounted"]]) == (1, ["cut_off"])


def test_a_cut_archive_is_refused(write):
    with pytest.raises(PlacesimError, match="gzip data is cut off"):
        placesim.load(write(gzip.compress(WHOLE["cann"].encode())[:-20], "trace.csv.gz"))


@pytest.mark.parametrize("at", [1, 2, 3])
@pytest.mark.parametrize("damage", [{1: ""}, {0: "mm?", 2: "lost"}])
def test_a_skipped_row_fails_a_limit_wherever_it_is(cli, write, at, damage):
    rows = list(COUNTED)
    rows[at] = [damage.get(column, cell) for column, cell in enumerate(rows[at])]
    path = write(aten.delimited(rows), "ops.csv")
    status, output, _ = cli("simulate", path, "--hw", "ane", "--max-ms", 1000, "--json")
    [gap] = json.loads(output)["uncounted"]
    assert (status, gap["code"], f"line {at + 1}" in gap["message"]) == (1, "skipped_row", True)


def test_a_skipped_row_leaves_the_other_models_complete(load):
    text = aten.delimited([aten.HEADER, *aten.ROWS, ("aten.mm.default", "TIMM/b", "((T(?),), {})")])
    complete = [placesim.inspect(load(text, model=each)).complete for each in ("TIMM/a", "TIMM/b")]
    assert complete == [True, False]


@pytest.mark.parametrize(
    "header",
    [
        "op,count,args\n",
        "operator name\tused in model\targs",
        "| Name | Input Shapes | Output Shapes |\n|---|---|---|\n",
        test_traces.HEADER,
        test_tracy.TRACE.partition("\n")[0],
        test_msprof.TRACE.partition("\n")[0],
    ],
)
def test_a_header_alone_is_named_as_the_cause(load, header):
    with pytest.raises(PlacesimError, match="has a header and no rows"):
        load(header)


def test_a_compute_plan_that_lacks_costs_is_incomplete_until_its_graph_is_given(write):
    entries = {
        f"{at}_ios17.relu_{name}": ("ane", "ane cpu", 30) for at, name in enumerate(("a", "out"))
    }
    plan = write(compute_plan(entries), "plan.json")
    assert [gap.code for gap in placesim.load(plan).uncounted] == ["skipped_row"]
    ops = (f"{t(8, 8)} a = relu(x = x)", f"{t(8, 8)} out = relu(x = a)")
    assert placesim.load(plan, graph=write(mil(f"{t(8, 8)} x", *ops), "net.mil")).uncounted == ()


@pytest.mark.parametrize(
    "pattern",
    [
        "data/ascend/traces/*kernel_details.csv",
        "data/tenstorrent/traces/distilbert*",
        "data/tenstorrent/layers/matmuls/*.csv",
        "data/workloads/op_logs/speech_transformer*",
        "samples/00[012]_*",
    ],
)
def test_whole_real_files_are_complete(data, pattern):
    gaps = {path.name: placesim.load(path).uncounted for path in data.glob(pattern)}
    assert set(gaps.values()) == {()}
