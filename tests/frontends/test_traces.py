import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import placesim
from helpers import damaged, source
from placesim import PlacesimError
from placesim.frontends.traces import ort, table, values

HEADER = "op,input_shapes,output_shapes,dtype,time_ms\n"
TABLE = HEADER + 'conv,1x8x16x16;4x8x3x3,,fp16,0.5\nrelu,"[[2, 3]]",,float32,0.25\n'


def rows(text):
    return table.read(source(text)).rows


def event(name, op, dur, inputs, output, **more):
    typed = {"input_type_shape": [{"float": s} for s in inputs]}
    args = {"op_name": op, **typed, "output_type_shape": [{"float": output}], **more}
    return {"cat": "Node", "name": f"{name}_kernel_time", "dur": dur, "args": args}


EVENTS = [
    {"cat": "Session", "name": "model_loading_uri", "dur": 900, "args": {}},
    event("fc", "Gemm", 70, [[1, 2048], [1000]], [1, 1000]),
    event("bn", "Conv", 9, [[1, 16, 4, 4], [16, 1, 1, 1], [16]], [1, 16, 4, 4]),
    event("fc", "Gemm", 50, [[1, 2048], [1000]], [1, 1000]),
    event("loop", "Loop", 500, [[1]], [1]),
    event("free", "Reshape", 0, [[4]], [4]),
]


@pytest.mark.parametrize(
    ("line", "kind", "macs", "out"),
    [
        ("conv,1x8x16x16;4x8x3x3,", "conv", 4 * 8 * 9 * 256, (1, 4, 16, 16)),
        ("Conv,1x8x16x16;8x1x3x3;8,1x8x7x7", "conv", 8 * 9 * 49, (1, 8, 7, 7)),
        ("linear,2x5x7;3x7,", "matmul", 2 * 5 * 7 * 3, (2, 5, 3)),
        ("MatMul,4x5x7;7x3,", "matmul", 4 * 5 * 7 * 3, (4, 5, 3)),
        ("Gemm,5x7;3x7,", "matmul", 5 * 7 * 3, (5, 3)),
        ("sdpa,2x4x8;2x6x8;2x6x3,", "attention", 2 * 4 * 6 * (8 + 3), (2, 4, 3)),
        ("add,4x1x3;5x1,", "elementwise", 0, (4, 5, 3)),
        ("LayerNorm,4x8,", "norm", 0, (4, 8)),
        ("max_pool2d,1x2x8x8,1x2x4x4", "pool", 0, (1, 2, 4, 4)),
    ],
)
def test_an_ops_work_comes_from_its_shapes(line, kind, macs, out):
    [row] = rows(f"{HEADER}{line},fp16,1")
    assert (row.subject.kind, row.subject.macs, row.subject.outputs[0].shape) == (kind, macs, out)


def test_a_stride_shrinks_a_convs_output():
    [row] = rows("op,shapes,stride,dtype,time_s\nconv,1x3x15x15;4x3x3x3,2,fp16,2")
    assert (row.subject.outputs[0].shape, row.time_ms) == ((1, 4, 8, 8), 2000)


@pytest.mark.parametrize(
    "text",
    [
        "My timings\n\nOp,DType,Time (\xb5s),Input Shapes\nrelu,FP16,1500,2x3",
        'op;shapes;dtype;time_ms\nrelu;"(2, 3)";half;1,5',
        "op\tshapes\tdtype\tmedian_ns\tmin_ns\n# a comment\nrelu\t[2,3]\tf16\t9e6\t1.5e6",
        "| op | shapes | dtype | ms |\n|---|---|---|---|\n| relu | 2 x 3 | fp16 | 1.5 |",
    ],
)
def test_tables_as_people_save_them(write, text):
    [row] = rows(text)
    assert (row.number, row.time_ms, row.subject.read_bytes) == (1, 1.5, 12)
    assert placesim.load(write(text, "t.csv")).format == "timing-table"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("relu,4,,fp16,0", "must be above zero"),
        ("relu,4,,fp16,-1", "must be above zero"),
        ("relu,4,,fp16,", "time is missing"),
        ("relu,4,,fp16,nan", "not a number"),
        ("relu,4,,fp16,1e999", "not between"),
        ("relu,4,,fp61,1", "unknown dtype"),
        ("relu,4xN,,fp16,1", "not a list of shapes"),
        ("relu,[4,4],,fp16,1", "more cells than the header"),
        ("matmul,4x5;6x7,,fp16,1", "cannot be multiplied"),
        ("matmul,4x5;5x7,4x9,fp16,1", "an output of [4, 7]"),
        ("matmul,4x5,,fp16,1", "needs the shapes of x and y"),
        ("conv,1x8x4x4;4x3x3x3,,fp16,1", "does not fit"),
        ("add,4;5,,fp16,1", "do not broadcast"),
        ("max_pool,1x2x8x8,,fp16,1", "Add output_shapes"),
    ],
)
def test_a_bad_row_keeps_its_number(line, cause):
    trace = table.read(source(f"{HEADER}{line}\nrelu,4,,fp16,1"))
    [(number, message)] = trace.bad
    assert (number, [row.number for row in trace.rows]) == (1, [2])
    assert cause in message


def test_a_time_needs_a_unit():
    with pytest.raises(PlacesimError, match="no column of times with a unit"):
        rows("op,shapes,dtype,time\nrelu,4,fp16,1")


def test_a_profile_gives_each_nodes_least_time():
    trace = ort.read(source(json.dumps(EVENTS, indent=0)))
    fc, bn = trace.rows
    assert (fc.number, fc.name, fc.time_ms, fc.subject.macs) == (4, "fc", 0.05, 2048 * 1000)
    assert bn.subject.kind == "batch_norm"
    graph = trace.graph()
    assert [op.name for op in graph.ops] == ["fc", "bn", "free"]
    assert [(gap.code, "row 5" in gap.message) for gap in graph.uncounted] == [
        ("control_flow", True)
    ]


@pytest.mark.parametrize("text", [TABLE, json.dumps(EVENTS)])
def test_no_trace_takes_dimensions(load, text):
    with pytest.raises(PlacesimError, match="--dim size: a trace's shapes are fixed"):
        load(text, dims={"size": 2})
    with pytest.raises(PlacesimError, match=r"--dim batch=2: op '\w+' .* has no edges"):
        load(text, dims={"batch": 2})


def test_a_real_profile_has_resnet50s_work(data):
    graph = placesim.load(data / "data/cpu/ort_profile_light_resnet50.json.gz")
    model = placesim.load(data / "data/workloads/onnx/light_resnet50.onnx")
    assert len(graph.ops) == 59
    assert sum(op.macs for op in graph.ops) == sum(op.macs for op in model.ops)


@given(st.lists(st.lists(st.integers(0, 10**6), min_size=1, max_size=5), min_size=1, max_size=4))
def test_both_spellings_of_shapes(shapes):
    short = ";".join("x".join(map(str, shape)) for shape in shapes)
    assert (
        values.parse_shapes(short)
        == values.parse_shapes(json.dumps(shapes))
        == list(map(tuple, shapes))
    )


@given(st.one_of(damaged(TABLE), damaged(json.dumps(EVENTS))))
def test_a_damaged_trace_gives_a_result_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "damaged-trace"
    path.write_text(text)
    try:
        outcome = json.dumps(placesim.validate(path, "cpu").to_dict(), allow_nan=False)
    except PlacesimError as error:
        outcome = str(error)
    assert str(path) in outcome
