"""Files as people, Windows and spreadsheets save them give what clean ones give."""

import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import cann
import placesim
import tt
from helpers import EXAMPLE, ROOT, compute_plan, damaged, source, survives
from placesim import PlacesimError, charsets, frontends
from placesim.frontends.traces import Trace, table

ARGS = "((T([8, 64], f16), T([8, 64], f16)), {})"
TABLES = {
    "timings": "name,op,input_shapes,dtype,device,time_us\n"
    "Größe,relu,2x3,fp16,ane,12345.5\nb,linear,8x4;16x4,fp16,cpu,2.125\n",
    "aten": f'model,op,args,count\nrésumé,aten.add.Tensor,"{ARGS}",1200\n'
    f'b,aten.mul.Tensor,"{ARGS}",2\n',
    "tracy": tt.tracy(("Matmul", 1_234_567, [(19, 768), (768, 3072), (19, 3072)], {})),
    "cann": cann.trace(
        cann.row("Add", 0, 1234.5, "512,1024;1024", "512,1024"),
        cann.row("Relu", 2000, 7.125, "512,1024", "512,1024"),
    ),
}
PLAN = compute_plan(
    {"1_ios16.conv_x": ("ANE", "CPU ANE", 60), "2_ios16.cumsum_x": ("CPU", "CPU", 40)}
)
EXAMPLES = ("attention-block.mlir", "camera-pipeline.json", "gelu_binary.json")
TEXTS = {
    **TABLES,
    "compute plan": PLAN,
    "mil": EXAMPLE.read_text(),
    "plan": (ROOT / "tests/released/plan-v1.json").read_text(),
    **{name: (ROOT / "plans" / name).read_text() for name in EXAMPLES},
}
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank rows": lambda text: "\n\n" + text.replace("\n", "\n\n"),
    "web page": lambda text: f"Skip to content\nSign in, or sign up\nOp, by op\n\n{text}",
}


def numbers(change):
    """Applied to each cell of a column of times, counts or sizes."""

    def changed(rows):
        wanted = [bool(re.search(r"(?i)time|duration|count|_X", name)) for name in rows[0]]
        return [
            [
                change(cell) if is_wanted and re.fullmatch(r"[\d.]+", cell.strip()) else cell
                for cell, is_wanted in zip(row, wanted, strict=True)
            ]
            for row in rows
        ]

    return changed


def spelt(cell, group, point):
    whole, mark, part = cell.strip().partition(".")
    return f"{int(whole):,}".replace(",", group) + mark.replace(".", point) + part


def shortest(cell):
    return f"{float(cell):.6E}" if len(cell) < 9 else cell


SPREADSHEETS = {
    "capitals": (",", lambda rows: [[f" {name.upper()} " for name in rows[0]], *rows[1:]]),
    "small letters": ("\t", lambda rows: [[name.lower() for name in rows[0]], *rows[1:]]),
    "other columns": (",", lambda rows: [["a remark", *row[::-1]] for row in rows]),
    "empty cells": (";", lambda rows: [["Title", ""], [""] * 9, *rows, [""] * len(rows[0])]),
    "header again": (",", lambda rows: [*rows[:2], rows[0], *rows[2:]]),
    "English": (",", numbers(lambda cell: spelt(cell, ",", "."))),
    "German": (";", numbers(lambda cell: spelt(cell, ".", ","))),
    "French": (";", numbers(lambda cell: spelt(cell, "\u202f", ","))),
    "Swiss": (";", numbers(lambda cell: spelt(cell, "'", "."))),
    "pasted": ("\t", numbers(lambda cell: spelt(cell, "", ","))),
    "scientific": (",", numbers(shortest)),
}


@pytest.fixture
def read(write):
    def read(content):
        found = frontends.read_timed(write(content, "input.txt"), {}, None)
        graph = found.graph() if isinstance(found, Trace) else found
        rows = [(row.number, row.time_ms, row.device) for row in getattr(found, "rows", ())]
        return graph.ops, graph.costs, graph.recording, graph.warnings, rows

    return read


def as_csv(rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_any_text(read, name, way):
    assert read(SAVED[way](TEXTS[name])) == read(TEXTS[name])


@pytest.mark.parametrize("way", SPREADSHEETS)
@pytest.mark.parametrize("name", TABLES)
def test_any_table(read, name, way):
    delimiter, change = SPREADSHEETS[way]
    rows = list(csv.reader(io.StringIO(TABLES[name])))
    assert read(as_csv(change(rows), delimiter)) == read(TABLES[name])


def test_a_trace_from_a_chinese_windows(write):
    names = ("编码器第一层的加法", "第二层的激活函数", "注意力之后的残差连接", "输出层的激活函数")
    rows = (cann.row("Relu", 100 * at, 7.5, "512,1024", "512,1024") for at in range(4))
    text = cann.trace(*rows, header=cann.OP_SUMMARY).replace("aclnn_Relu", "{}").format(*names)
    graph = placesim.load(write(text.encode("gbk"), "op_summary.csv"))
    assert [(op.label, op.recorded.measured_ms) for op in graph.ops] == [(n, 0.0075) for n in names]


@given(st.text(max_size=12), st.sampled_from([0, 10, 300]))
@example("矩阵乘法", 10)
@example("# coding: gbk é", 0)
def test_valid_utf_8_is_never_taken_for_a_code_page(name, rows):
    filler = "b,linear,8x4;16x4,fp16,cpu,2.125\n" * rows
    text = f"name,op\n{filler}{name},relu\n{filler}{filler}"
    assert charsets.decode(text.encode()).text == text


@pytest.mark.parametrize("encoding", ["shift_jis", "cp1251", "big5"])
def test_another_code_page_garbles_no_number(read, encoding):
    name = "Ђ…слой" if encoding == "cp1251" else "、計算。"
    text = TABLES["timings"].replace("Größe", name)
    assert read(text.encode(encoding))[-1] == read(text)[-1]


def times_of(cells, delimiter):
    rows = [("op", "shapes", "time_ms"), *(("relu", "2", cell) for cell in cells)]
    trace = table.read(source(as_csv(rows, delimiter)))
    assert trace.bad == ()
    return [row.time_ms for row in trace.rows]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", "1.234", [1.234]),
        (";", "1,234", [1.234]),
        (";", "1.234 0.5", [1.234, 0.5]),
        (";", "1.234 0,5", [1234, 0.5]),
        (",", "1,234 1,234,567", [1234, 1234567]),
        (",", "12,500 850", [12500, 850]),
        (";", "1.051 1 2 3 4", [1051, 1, 2, 3, 4]),
        (",", "12,34,567.5", [1234567.5]),
        (";", "1,5E-02", [0.015]),
    ],
)
def test_the_other_numbers_or_the_delimiter_settle_a_mark(delimiter, cells, expected):
    assert times_of(cells.split(), delimiter) == expected


@pytest.mark.parametrize(
    ("delimiter", "cells"), [(",", "1,234"), (";", "1.234 5.678"), ("\t", "1.234 1 2 3 4")]
)
def test_a_number_that_can_be_read_two_ways_is_refused(delimiter, cells):
    with pytest.raises(PlacesimError, match=r"row 1: '1.234' may be 1234 or 1\.234"):
        times_of(cells.split(), delimiter)


@given(
    st.lists(st.integers(1, 10**7), min_size=1, max_size=6),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([",,.", ",_.", ";.,", ";_,", "; ,", ";_.", "\t,.", "\t_,", ",_,"]),
)
def test_no_convention_is_misread(counts, places, marks):
    values = [count / 10**places for count in counts]
    cells = [spelt(f"{each:.{places}f}", marks[1].strip("_"), marks[2]) for each in values]
    try:
        found = times_of(cells, marks[0])
    except PlacesimError as error:
        found = values if "no other number shows which" in str(error) else error
    assert found == values


def test_a_size_that_has_lost_digits_is_not_guessed(load):
    with pytest.raises(PlacesimError, match="row 1: INPUT_1 is not four sizes"):
        load(TABLES["tracy"].replace("3072[3072]", "3.07E+03").replace("3072", "3.07E+03"))


def test_a_cell_of_several_lines_and_a_stray_quote():
    text = 'op,shapes,time_ms,remark\nrelu,2,1,"two\nlines"\n'
    text += 'relu,2,2,"stray\nrelu,2,3,"too\nrelu,2,4,\n'
    rows = table.read(source(text)).rows
    assert [(row.number, row.time_ms) for row in rows] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_device_names_as_they_are_typed(read, cli):
    assert read(PLAN.replace('"ANE"', '" Neural Engine"')) == read(PLAN)
    assert read(TABLES["timings"].replace("ane", "Neural Engine")) == read(TABLES["timings"])
    tasks = TEXTS["camera-pipeline.json"]
    assert read(tasks.replace('"gpu":', '"GPU ":')) == read(tasks)
    typed, plain = (
        json.loads(cli("simulate", EXAMPLE, "--json", *flags.split())[1])["latency_ms"]
        for flags in (
            "--hw ANE --policy ANE --pin relu=CPU --compute-units CPU_AND_NE",
            "--hw ane --policy ane --pin relu=cpu --compute-units cpu-and-ne",
        )
    )
    assert typed == plain


def test_two_spellings_of_one_device_in_a_task(load):
    with pytest.raises(PlacesimError, match="task 'decode' has two costs for one device"):
        load(TEXTS["camera-pipeline.json"].replace('"gpu": 2', '"CPU": 2'))


@pytest.mark.parametrize("name", ["plan", "compute plan"])
def test_damaged_json_gives_a_graph_or_a_message(write, name):
    @given(damaged(TEXTS[name]))
    def check(text):
        assert survives(write(text, "input.txt"))

    check()
    assert placesim.load(write(TEXTS[name])).ops
