import pickle
from dataclasses import replace

import pytest
from hypothesis import given

import placesim
from placesim.ir.folding import fold
from placesim.ir.repeats import NotSteadyError, Repeat, check_steady, refold, unroll
from stacks import stack, stacks


def describe(ops):
    return [(op.type, [t.shape for t in (*op.inputs, *op.outputs)], op.attrs) for op in ops]


def test_two_instances_stay_on_each_side_of_the_steady_one():
    folded = fold(stack(["linear", "relu"], 20))
    [(start, stop, times)] = folded.repeats
    assert stop - start == 2
    assert times >= 15
    assert (folded.op_count, len(folded.ops)) == (42, 42 - 2 * (times - 1))


def test_a_block_that_differs_splits_the_run_in_two():
    graph = stack(["linear", "relu"], 30)
    ops = [replace(op, type="gelu") if op.name == "block.15.1" else op for op in graph.ops]
    folded = fold(replace(graph, ops=tuple(ops)))
    assert len(folded.repeats) == 2
    assert [n for op, n in zip(folded.ops, folded.counts, strict=True) if op.type == "gelu"] == [1]


def test_equal_ops_that_are_wired_differently_are_not_one_block():
    graph = stack(["linear", "masked"], 12)
    early = graph.ops[2].outputs[0]
    ops = [
        replace(op, inputs=(op.inputs[0], early)) if op.name == "block.6.1" else op
        for op in graph.ops
    ]
    folded = fold(replace(graph, ops=tuple(ops)))
    assert dict(zip((op.name for op in folded.ops), folded.counts, strict=True))["block.6.1"] == 1


def test_a_short_stack_is_left_alone():
    graph = stack(["linear", "relu"], 4)
    assert fold(graph) is graph


@given(stacks)
def test_a_folded_graph_is_valid_and_unrolls_to_the_same_ops(graph):
    folded = fold(graph)
    assert replace(folded).ops == folded.ops  # `replace` checks a graph, and puts it in order.
    assert describe(unroll(folded.ops, folded.repeats)) == describe(graph.ops)


@pytest.mark.parametrize("name", ["llama-prefill", "llama-decode", "bert"])
def test_a_deep_zoo_model_folds_as_if_it_had_been_built_in_full(name):
    graph = placesim.load(f"zoo:{name}", dims={"layers": 40})
    folded, in_full = fold(graph), pickle.loads(pickle.dumps(graph))
    assert folded == fold(in_full)
    assert sum("layer" in op.name and ".39." in op.name for op in in_full.ops) > 5


def test_refolding_undoes_unrolling_unless_an_instance_has_changed():
    repeats = [Repeat(1, 3, 2), Repeat(4, 5, 3)]
    assert unroll("abcde", repeats) == list("abcbcdeee")
    assert refold("abcbcdeee", repeats) == list("abcde")
    with pytest.raises(NotSteadyError):
        refold("abcbcdexe", repeats)


def test_a_repeat_is_steady_only_between_equal_neighbours():
    check_steady("xababab", [Repeat(3, 5, 9)])
    with pytest.raises(NotSteadyError):
        check_steady("xababac", [Repeat(3, 5, 9)])
