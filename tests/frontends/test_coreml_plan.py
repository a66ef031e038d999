import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import helpers
from helpers import compute_plan
from placesim import PlacesimError
from placesim.frontends import coreml_plan

PLAN = compute_plan(
    {
        "12_ios16.conv_transpose_x_weight": ("ANE", "CPU ANE", 70.0),
        "5_pad_pad_x_constant_val_mode": ("CPU", "CPU", 10.0),
        "9_expand_dims_x_axes": ("CPU", "CPU ANE", 20.0),
        "13_ios18.matmul_transpose_x_x_y": ("ANE", "CPU ANE", 0.0),
    }
)


def read(text):
    source = helpers.source(text, "plan")
    if not coreml_plan.recognises(source):
        raise PlacesimError("not recognised")
    return coreml_plan.read(source)


def test_keys_are_split_by_the_longest_known_op_and_sorted():
    graph = read(PLAN)
    assert [(op.position, op.type) for op in graph.ops] == [
        (5, "pad"),
        (9, "expand_dims"),
        (12, "conv_transpose"),
        (13, "matmul"),
    ]
    assert (graph.has_shapes, graph.warnings, graph.recording.devices) == (
        False,
        (),
        ("ane", "cpu"),
    )
    assert len(graph.to_networkx().edges) == 3


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(PLAN.encode(), mtime=0),
        PLAN.encode("utf-16"),
        PLAN.encode("utf-8-sig"),
        PLAN.replace("\n", "\r\n"),
        f"A page's logo\nraw {{history}}\n91.5 kB\n {PLAN}\nFooter",
        PLAN.replace("\n", ""),
        PLAN.replace(" ", "\xa0"),
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content).ops == read(PLAN).ops


def test_oddities_are_warned_of():
    entries = {
        "0_constexpr_lut_to_dense": ("CPU", "CPU", None),
        "1_relu_x": ("ANE", "ANE", 40),
        "2_ios26.new_op_x": ("CPU", "CPU", 1),
    }
    graph = read(compute_plan(entries))
    assert [op.kind for op in graph.ops] == ["activation", "unknown"]
    assert "add up to 41%" in graph.uncounted[0].message
    for part in ("no cost for 1 op", "stored weights"):
        assert part in " ".join(graph.warnings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("70.0", "-1", "12_ios16.conv_transpose_x_weight.cost: input should be greater"),
        ("70.0", '"70"', "cost: input should be a valid number"),
        ("70.0", "NaN", "x_weight.cost: input should be"),
        ('"dispatch": "ANE"', '"dispatch": "TPU"', "dispatch: input should be 'ane'"),
        ("5_pad", "pad", "a plan's key must look like"),
        ("9_expand_dims_x_axes", "5_pad_pad_x_constant_val_mode", "appears twice"),
        ("70.0", "70.0 1", "line 8, column 16: not valid JSON"),
    ],
)
def test_bad_plans(old, new, message):
    with pytest.raises(PlacesimError, match=message):
        read(PLAN.replace(old, new))


def test_two_plans_in_one_file_are_refused():
    with pytest.raises(PlacesimError, match="more JSON follows"):
        read(f"{PLAN}\n{PLAN}")


@given(st.integers(1, len(PLAN) - 1))
def test_a_plan_cut_anywhere_says_so(length):
    with pytest.raises(PlacesimError, match="cut off"):
        read(PLAN[:length])


@given(
    st.lists(
        st.sampled_from(["add", "reduce_log_sum_exp", "resize", "resize_bilinear", "relu6"]),
        min_size=1,
    )
)
def test_any_list_of_ops_comes_back(types):
    entries = {f"{3 * at}_ios17.{op}_x_y": ("ANE", "ANE", 1) for at, op in enumerate(types)}
    assert [op.type for op in read(compute_plan(entries)).ops] == types
