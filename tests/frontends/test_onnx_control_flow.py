import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim import PlacesimError
from placesim.frontends import control_flow
from tests.onnx_models import (
    BOOL,
    FAMILIES,
    FLOAT,
    INT64,
    body,
    build,
    count_macs,
    external,
    helper,
    info,
    model,
    node,
    numpy,
    ones,
    onnx,
    read,
    refusal,
    run_shapes,
    tensor,
    types,
)

TRUE = numpy.array(True)
FLAG = info("flag", [], BOOL)
TRIPS = info("trips", [], INT64)


def loop(nodes, state, results, inputs="trips - x", outputs="y", *, stored=None, name="steps"):
    """Return a Loop whose body calls its count `i`. It gives the condition `again`, if any."""
    if not any("again" in each.output for each in nodes):
        nodes = [node("Identity", f"{name}_go", f"{name}_again"), *nodes]
    again = "again" if any("again" in each.output for each in nodes) else f"{name}_again"
    counter = info("i" if name == "steps" else f"{name}_i", [], INT64)
    given = [
        counter,
        info(f"{name}_go", [], BOOL),
        *(onnx.ValueInfoProto(name=n) for n in state.split()),
    ]
    found = [info(again, [], BOOL), *(onnx.ValueInfoProto(name=n) for n in results.split())]
    return node("Loop", inputs, outputs, body=body(nodes, given, found, stored), name=name)


def power(**options):
    return loop([node("MatMul", "h w", "next")], "h", "next", **options)


def branch(then_nodes, else_nodes, stored=(None, None), outputs="y"):
    bodies = [
        body(nodes, stored=own) for nodes, own in zip((then_nodes, else_nodes), stored, strict=True)
    ]
    return node("If", "flag", outputs, then_branch=bodies[0], else_branch=bodies[1], name="pick")


def shapes(graph):
    return [each.shape for each in graph.outputs]


@pytest.mark.parametrize("hardware", FAMILIES)
def test_a_loop_costs_what_its_unrolled_form_does(hardware):
    inputs, stored = {"x": [512, 1024]}, {"w": external("w", [1024, 1024], FLOAT)}
    looped = build([power(inputs="trips go x")], inputs, {"trips": 12, "go": TRUE, **stored})
    chain = [node("MatMul", f"t{at} w" if at else "x w", f"t{at + 1}") for at in range(12)]
    chain.append(node("Identity", "t12", "y"))  # A loop hands its last value on.
    results = [placesim.simulate(each, hardware) for each in (looped, build(chain, inputs, stored))]
    assert count_macs(looped) == 12 * 512 * 1024 * 1024
    assert results[0].complete
    assert results[0].latency_ms == pytest.approx(results[1].latency_ms, rel=0.01)


def test_a_run_time_count_is_asked_for():
    step = loop(
        [node("MatMul", "h w", "next"), node("Neg", "next", "row")],
        "h",
        "next row",
        outputs="y rows",
    )
    content = model([step], {"x": [4, 8], "trips": TRIPS}, {"w": ones(8, 8)})
    unknown = read(content)
    assert [each.dynamic for each in unknown.outputs] == [False, True]
    assert unknown.uncounted[0].fix.startswith("Give --dim steps.steps=N")
    assert [gap.code for gap in placesim.simulate(unknown, "cpu").uncounted] == ["control_flow"]
    assert not placesim.simulate(unknown, "cpu", pins={"steps": "1ms"}).complete
    graph = read(content, **{"steps.steps": 5})
    assert (count_macs(graph), shapes(graph)) == (5 * 4 * 8 * 8, run_shapes(content, {"trips": 5}))
    assert placesim.simulate(graph, "cpu").complete


def test_a_condition_on_a_counter_is_evaluated():
    nodes = [node("Less", "i last", "again"), node("MatMul", "h w", "next")]
    stored = {"w": ones(8, 8), "last": 6, "trips": 2**63 - 1, "go": TRUE}
    content = model([loop(nodes, "h", "next i", "trips go x", "y counts")], {"x": [1, 8]}, stored)
    graph = read(content)
    assert (count_macs(graph), graph.uncounted) == (7 * 64, ())
    assert shapes(graph) == run_shapes(content) == [(1, 8), (7,)]


def test_a_condition_on_data_is_bounded_by_the_trip_count():
    nodes = [
        node("MatMul", "h w", "next"),
        node("ReduceMax", "next", "peak", keepdims=0),
        node("Less", "peak limit", "again"),
    ]
    stored = {"w": ones(8, 8), "limit": ones(), "trips": 20, "go": TRUE}
    content = model([loop(nodes, "h", "next", "trips go x")], {"x": [1, 8]}, stored)
    assert "up to 20" in read(content).uncounted[0].message
    assert count_macs(read(content, **{"steps.steps": 9})) == 9 * 64
    with pytest.raises(PlacesimError, match="at most 20"):
        read(content, **{"steps.steps": 21})


def test_a_state_that_grows_is_followed():
    grow = loop([node("Concat", "h x", "next", axis=0)], "h", "next")
    content = model([grow], {"x": [2, 3]}, {"trips": 4})
    assert shapes(read(content)) == run_shapes(content) == [(10, 3)]
    assert build([grow], {"x": [2, 3], "trips": TRIPS}).outputs[0].dynamic


def test_the_weights_of_a_body_count_once():
    nodes = [
        node("Constant", "", "literal", value=tensor("", ones(8, 8))),
        node("Transpose", "own", "turned"),
        node("MatMul", "h turned", "a"),
        node("MatMul", "a literal", "b"),
        node("MatMulNBits", "b packed s", "next", domain="com.microsoft", K=8, N=8, block_size=8),
    ]
    stored = {"own": ones(8, 8), "packed": ones(8, 1, 4, dtype="uint8"), "s": ones(8)}
    graph = build([loop(nodes, "h", "next", stored=stored)], {"x": [1, 8]}, {"trips": 10})
    assert placesim.inspect(graph).parameter_elements == 3 * 64
    assert sum(each.stored_bytes for each in graph.weights) == 256 + 256 + 32 + 32


def test_nested_loops_multiply_and_share_one_count():
    inner = loop([node("MatMul", "g w", "more")], "g", "more", "trips - h", "next", name="inner")
    content = model(
        [loop([inner], "h", "next", "three - x")],
        {"x": [1, 8], "trips": TRIPS},
        {"w": ones(8, 8), "three": 3},
    )
    [gap] = read(content).uncounted
    assert "--dim steps_0_inner.steps=N" in gap.fix
    assert count_macs(read(content, **{"steps_0_inner.steps": 4})) == 3 * 4 * 64


def test_a_loop_past_the_limit_is_cut_at_once():
    step = loop([node("MatMul", "h w", "next")], "h", "next next", outputs="y rows")
    graph = build([step], {"x": [1, 8]}, {"w": ones(8, 8), "trips": 10**9})
    assert f"limit of {control_flow.MAX_UNROLLED_OPS:,}" in graph.uncounted[0].message
    assert (count_macs(graph), shapes(graph)[1]) == (64, (10**9, 1, 8))


@pytest.mark.parametrize("hardware", FAMILIES)
@pytest.mark.parametrize("pattern", ["steps", "Loop"])
def test_a_pin_is_the_time_of_the_whole_loop(hardware, pattern):
    nodes = [node("MatMul", "h w", "sum"), node("Relu", "sum", "next")]
    stored = {"w": external("w", [2048, 2048], FLOAT), "trips": 3}
    graph = build([loop(nodes, "h", "next")], {"x": [2048, 2048]}, stored)
    free, timed = (placesim.simulate(graph, hardware, pins={pattern: t}) for t in ("0ms", "2ms"))
    assert timed.latency_ms - free.latency_ms == pytest.approx(2, abs=0.05)
    assert free.latency_ms < placesim.simulate(graph, hardware).latency_ms / 2


def test_a_loop_is_incomplete_until_its_count_or_its_time_is_given(cli, write):
    nodes = [node("NonZero", "h", "places"), node("MatMul", "h w", "next")]
    content = model([loop(nodes, "h", "next")], {"x": [4, 8], "trips": TRIPS}, {"w": ones(8, 8)})
    command = ("simulate", write(content, "loop.onnx"), "--hw", "cpu", "--max-ms", 9)
    status, out, _ = cli(*command)
    assert (status, "--pin steps=Nms" in " ".join(out.split())) == (1, True)
    assert cli(*command, "--pin", "steps=2ms")[0] == 0
    assert cli(*command, "--pin", "steps=2ms", "--require-fit")[0] == 1
    assert cli(*command, "--dim", "steps.steps=3", "--dim", "steps_0_places.1=5")[0] == 0


@pytest.mark.parametrize(("flag", "expected"), [(True, "Concat"), (False, "Neg")])
def test_a_constant_condition_picks_its_branch(flag, expected):
    chosen = branch([node("Concat", "x x", "t", axis=0)], [node("Neg", "x", "t")])
    assert types(build([chosen], {"x": [2]}, {"flag": numpy.array(flag)})) == [expected]


def test_a_branch_is_its_costlier_body_unless_another_is_chosen():
    twice = [node("MatMul", "x w", "u"), node("MatMul", "u w", "t")]
    content = model(
        [branch([node("Neg", "x", "t")], twice)], {"x": [1, 8], "flag": FLAG}, {"w": ones(8, 8)}
    )
    graph = read(content)
    assert (types(graph), graph.uncounted) == (["MatMul", "MatMul", "If"], ())
    assert types(read(content, **{"pick.branch": 1})) == ["Neg", "If"]


@pytest.mark.parametrize(("side", "fits"), [(2**15, False), (2**10, True)])
def test_the_weights_of_both_branches_are_in_memory(side, fits):
    """At 2^15, one body's weights take 6 GiB in fp16, and the chip has 8."""
    nodes = [node("MatMul", f"{a} w{a}", b) for a, b in ("xu", "uv", "vt")]
    stored = {f"w{a}": external(f"w{a}", [side, side], FLOAT) for a in "xuv"}
    graph = build([branch(nodes, nodes, (stored, stored))], {"x": [1, side], "flag": FLAG})
    assert placesim.inspect(graph).parameter_elements == 6 * side**2
    result = placesim.simulate(graph, "apple-m1")
    assert (result.fits, result.complete, count_macs(graph)) == (fits, True, 3 * side**2)


def test_a_body_that_does_not_fit_leaves_the_choice_to_the_user():
    chosen = branch(
        [node("MatMul", "x w", "t")], [node("Neg", "x", "t")], ({"w": ones(5, 5)}, None)
    )
    content = model([chosen], {"x": [1, 8], "flag": FLAG})
    assert "--dim pick.branch=N" in read(content).uncounted[0].fix
    graph = read(content, **{"pick.branch": 2})
    assert (graph.uncounted, [each.shape for each in graph.parameters]) == ((), [(5, 5)])
    with pytest.raises(PlacesimError, match="then_branch: node 'MatMul_0'"):
        read(content, **{"pick.branch": 1})


def test_what_differs_between_branches_is_not_taken_as_known():
    sizes = [[node("Constant", "", "t", value_ints=[size])] for size in (2, 900)]
    graph = build(
        [branch(*sizes, outputs="size"), node("Expand", "x size")], {"x": [1], "flag": FLAG}
    )
    assert graph.outputs[0].dynamic
    larger = branch([node("MatMul", "x w", "t")], [node("Identity", "x", "t")])
    [gap] = build([larger], {"x": [1, 8], "flag": FLAG}, {"w": ones(8, 2)}).uncounted
    assert "larger results" in gap.message


def test_a_branch_in_a_loop_follows_the_counter():
    nodes = [
        node("Less", "i two", "flag"),
        branch([node("MatMul", "h w", "t")], [node("Neg", "h", "t")], outputs="next"),
    ]
    graph = build(
        [loop(nodes, "h", "next")], {"x": [1, 8]}, {"w": ones(8, 8), "two": 2, "trips": 5}
    )
    assert types(graph) == ["MatMul", "MatMul", "Neg", "Neg", "Neg", "Loop"]


def scan(inputs, **attributes):
    nodes = [
        node("MatMul", "h w", "carried"),
        node("Add", "carried row", "next"),
        node("Neg", "next", "out"),
    ]
    step = body(
        nodes, [info("h", [2, 8]), info("row", [2, 8])], [info("next", [2, 8]), info("out", [2, 8])]
    )
    return node("Scan", inputs, "y rows", body=step, num_scan_inputs=1, **attributes)


@pytest.mark.parametrize(
    ("scanned", "inputs", "opset", "steps"),
    [
        (scan("h0 x"), {"h0": [2, 8], "x": [5, 2, 8]}, 17, 5),
        (
            scan("h0 x", scan_input_axes=[1], scan_output_axes=[-1], scan_input_directions=[1]),
            {"h0": [2, 8], "x": [2, 4, 8]},
            17,
            4,
        ),
        (scan("- h0 x"), {"h0": [3, 2, 8], "x": [3, 4, 2, 8]}, 8, 12),
    ],
)
def test_a_scan_runs_once_for_each_slice(scanned, inputs, opset, steps):
    content = model([scanned], inputs, {"w": ones(8, 8)}, opset=opset)
    graph = read(content)
    assert (count_macs(graph), graph.uncounted) == (steps * 2 * 64, ())
    assert shapes(graph) == run_shapes(content)


def test_a_list_that_a_loop_appends_to_is_followed():
    nodes = [
        node("SequenceAt", "pieces i", "piece"),
        node("MatMul", "piece w", "row"),
        node("SequenceInsert", "rows row", "more"),
    ]
    whole = [
        node("SplitToSequence", "x two", "pieces"),
        node("SequenceLength", "pieces", "trips"),
        node("SequenceEmpty", "", "none"),
        loop(nodes, "rows", "more", "trips - none", "all"),
        node("SequenceErase", "all", "most"),
        node("ConcatFromSequence", "most", axis=0, new_axis=1),
    ]
    content = model(whole, {"x": [7, 8]}, {"two": 2, "w": ones(8, 3)})
    graph = read(content)
    assert (count_macs(graph), graph.uncounted) == (7 * 8 * 3, ())
    assert shapes(graph) == run_shapes(content) == [(3, 2, 3)]


def test_a_run_time_place_in_a_ragged_list_is_asked_for():
    nodes = [
        node("SplitToSequence", "x sizes", "pieces"),
        node("SequenceAt", "pieces trips", name="at"),
    ]
    content = model(nodes, {"x": [7], "trips": TRIPS}, {"sizes": [2, 5]})
    assert read(content).uncounted[0].fix == "Give --dim at.item=N."
    assert shapes(read(content, **{"at.item": 2})) == run_shapes(content, {"trips": 1})


def test_a_map_runs_once_for_each_tensor():
    mapped = node("SequenceMap", "pieces", body=body([node("MatMul", "h w", "t")], [info("h")]))
    graph = build(
        [node("SplitToSequence", "x", "pieces"), mapped], {"x": [3, 8]}, {"w": ones(8, 2)}
    )
    assert (count_macs(graph), shapes(graph)) == (3 * 16, [(1, 2)] * 3)


def test_a_body_of_an_unknown_op_keeps_its_weights():
    decoder = body([node("MatMul", "x w", "t")], stored={"w": ones(8, 8)})
    graph = build([node("BeamSearch", "x", domain="com.microsoft", decoder=decoder)], {"x": [1, 8]})
    assert (graph.uncounted[0].code, graph.parameters[0].shape) == ("control_flow", (8, 8))


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (node("Loop", "trips - x"), "it has no body"),
        (power(inputs="trips - x x"), "its body needs 4 inputs and 3 outputs"),
        (power(inputs="x - x"), "it needs one number"),
        (scan("x x", scan_input_axes=[2]), "axis 2 does not fit rank 2"),
        (node("If", "go"), "it has no then_branch"),
        (node("SequenceAt", "x trips"), "not a sequence"),
    ],
)
def test_a_faulty_construct_is_named(faulty, cause):
    assert cause in refusal([faulty], {"x": [2, 8]}, {"trips": 2, "go": TRUE, "w": ones(8, 8)})


NESTED = model(
    [
        loop(
            [branch([node("MatMul", "h w", "t")], [node("Neg", "h", "t")], outputs="next")],
            "h",
            "next next",
            outputs="h0 stack",
        ),
        scan("h0 stack"),
    ],
    {"x": [2, 8], "flag": FLAG},
    {"trips": 2, "w": external("w", [8, 8], FLOAT)},
)


@settings(max_examples=100)
@given(st.dictionaries(st.integers(0, len(NESTED) - 1), st.integers(0, 127), max_size=2))
def test_damaged_bodies_give_a_graph_or_an_error(changes):
    try:
        graph = read(bytes(changes.get(place, byte) for place, byte in enumerate(NESTED)))
    except PlacesimError:
        assert changes
    else:
        assert graph.format == "onnx"


@pytest.mark.parametrize("faulty", [node("Relu", "all"), node("SequenceAt", "all all")])
def test_a_sequence_is_no_tensor(faulty):
    nodes = [node("SequenceConstruct", "x x", "all"), faulty]
    assert "a sequence where it needs a tensor" in refusal(nodes, {"x": [2]})


def test_a_sequence_input_is_given_its_length():
    inputs = {"x": helper.make_tensor_sequence_value_info("x", FLOAT, [2, 3])}
    content = model([node("ConcatFromSequence", "x", axis=0)], inputs)
    assert shapes(read(content, **{"x.length": 4})) == [(8, 3)]
    with pytest.raises(PlacesimError, match=r"--dim x\.length=N"):
        read(content)


def test_an_unrolled_model_survives_a_plan_and_another_batch(write, tmp_path):
    path = write(model([power()], {"x": [1, 8], "trips": TRIPS}, {"w": ones(8, 8)}), "loop.onnx")
    graph = placesim.load(path)
    placesim.save(graph, tmp_path / "plan.json")
    saved = placesim.load(tmp_path / "plan.json")
    assert (saved.ops, saved.uncounted) == (graph.ops, graph.uncounted)
    assert count_macs(placesim.load(path, dims={"batch": 4, "steps.steps": 3})) == 4 * 3 * 64
