"""Find the ops that compute a formula, in whatever order and grouping an exporter wrote them.

The search starts from an anchor, which is a rare op that each spelling has, such as the erf of a
GELU. It walks back to find the formula's input, and then forwards to each op that completes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from placesim.ir import Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.operators import checked_names
from placesim.ir.use_def import UseDef
from placesim.passes.canonical import operands
from placesim.passes.canonical.evaluation import OPERATORS, Evaluation, X
from placesim.passes.canonical.expressions import Expression, Symbol
from placesim.passes.splicing import Rewrite, Splice, rewrite_at

_LAST_OPS = f"add batch_norm clip exp maximum minimum mul real_div select sub {operands.ALIASES}"


class Formula:
    """Some expressions that stand for one operator, with an anchor that all their spellings have.

    Args:
        anchors: The operators that the anchor can have, separated by spaces.
        results: The expressions.
        reach: The most ops, apart from views and casts, between the input and the anchor.
        exponent: What a power is taken to be where the file does not say.
    """

    def __init__(self, anchors: str, *results: Expression, reach: int, exponent: int = 2) -> None:
        self.anchors, self.results = checked_names(anchors.split()), results
        self.reach, self.exponent = reach, exponent
        self.functions: dict[str, list[Symbol]] = {}
        for symbol in dict.fromkeys(symbol for each in results for symbol in each.walk()):
            self.functions.setdefault(symbol.name, []).append(symbol)


class Spelling(NamedTuple):
    """The ops that compute a formula, of which nothing else needs any but the last."""

    positions: Sequence[int]
    """Their positions, in order."""
    x: Tensor
    """The input, with the shape and the type of the result if the graph has it so."""
    weights: Mapping[int, tuple[Expression, Tensor]]
    epsilon: float
    """These two are as in `Evaluation`."""


Build = Callable[[UseDef, Spelling], Splice | None]


def rewrite_formulas(name: str, *forms: tuple[Formula, Build]) -> Rewrite:
    """Make a rewrite of each spelling of some formulas that their `build` does not turn down."""
    by_anchor = defaultdict(list)
    for form in forms:
        for anchor in form[0].anchors:
            by_anchor[anchor].append(form)

    @operands.cache_per_graph
    def find_by_root(index: UseDef) -> Mapping[int, list[tuple[Spelling, Build]]]:
        found = defaultdict(list)
        for at in [at for at, op in enumerate(index.ops) if op.operator in by_anchor]:
            for formula, build in by_anchor[index.ops[at].operator]:
                for spelling in _find_spellings(index, at, formula):
                    found[spelling.positions[-1]].append((spelling, build))
        return found

    def match(index: UseDef, at: int) -> Splice | None:
        for spelling, build in find_by_root(index).get(at, ()):
            if splice := build(index, spelling):
                return splice
        return None

    return rewrite_at(name, _LAST_OPS, match)._replace(find_roots=find_by_root)


def _find_spellings(index: UseDef, anchor: int, formula: Formula) -> Iterator[Spelling]:
    """Yield each spelling of a formula that has the op at some position as its anchor."""
    if not (evaluation := _find_input(index, anchor, formula)):
        return
    pending, seen, reached = [anchor], {anchor}, list[Expression]()
    while pending:
        op = index.ops[at := heappop(pending)]
        if not op.outputs or (value := evaluation.evaluate(op.outputs[0])) is None:
            continue
        if result := next(filter(value.is_close, formula.results), None):
            # An unknown factor on a finished formula is not part of it.
            if result in reached and not operands.is_alias(op):
                continue
            reached.append(result)
            if spelling := _collect_spelling(evaluation, at):
                yield spelling
        for reader in set(index.readers[op.outputs[0].name]) - seen:
            seen.add(reader)
            heappush(pending, reader)


def _find_input(index: UseDef, anchor: int, formula: Formula) -> Evaluation | None:
    """Return an evaluation from the nearest tensor that gives the anchor the right argument."""
    op = index.ops[anchor]
    for _ in range(formula.reach + 1 if op.outputs else 0):
        # Every path back from the anchor leads to the input, so any one will do.
        if not (operand := next((each for each in op.inputs if not each.constant), None)):
            return None
        x = operands.list_aliases(index, operand)[-1]
        evaluation = Evaluation(index, x, formula.functions, formula.exponent)
        if is_float(x.dtype) and evaluation.evaluate(index.ops[anchor].outputs[0]):
            return evaluation
        source = operands.list_aliases(index, x, operands.passes_values_on)[-1]
        if not (before := index.producer(source)) or before.operator not in OPERATORS:
            return None
        op = before
    return None


def _collect_spelling(evaluation: Evaluation, root: int) -> Spelling | None:
    """Return the ops from the input to a root, unless another op needs what one of them writes."""
    index, values = evaluation.index, evaluation.values
    inner, pending, inputs = {root}, [root], list[Tensor]()
    while pending:
        for tensor in index.ops[pending.pop()].inputs:
            if (value := values.get(tensor.name)) is X:
                inputs.append(tensor)
            elif value and (at := index.producers[tensor.name]) not in inner:
                inner.add(at)
                pending.append(at)
    ordered = sorted(inner)
    results = [each for at in ordered[:-1] for each in index.ops[at].outputs]
    if any(operands.is_read_outside(index, each, ordered) for each in results):
        return None
    if not (chosen := _choose_input(index, inputs, root)):
        return None
    x, views = chosen
    weights = {at: each for at, each in evaluation.weights.items() if at in inner}
    return Spelling(sorted(inner | views), x, weights, evaluation.epsilon)


def _choose_input(
    index: UseDef, inputs: Sequence[Tensor], root: int
) -> tuple[Tensor, set[int]] | None:
    """Return the form of the input that the fused op reads, and the views and casts after it.

    A root that is a view or a cast belongs to the formula only if it undoes one of those.
    """
    chains = [operands.list_aliases(index, each, operands.passes_values_on) for each in inputs]
    result, names = index.ops[root].outputs[0], [{t.name for t in chain} for chain in chains]
    common = [
        each
        for each in chains[0]
        if all(each.name in chain for chain in names)
        and each.elements == result.elements == operands.count_held(each)
    ]
    typed = [each for each in common if each.dtype == result.dtype]
    fitting = [each for each in typed if each.shape == result.shape]
    if not (
        choices := fitting if operands.is_alias(index.ops[root]) else fitting or typed or common
    ):
        return None
    x = choices[0]
    return x, {index.producers[each.name] for chain in chains for each in chain[: chain.index(x)]}
