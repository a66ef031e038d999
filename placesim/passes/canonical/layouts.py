"""Runs of reshapes and permutes, and those that have a name: head split, head merge and shuffle."""

from collections.abc import Callable, Iterator

from placesim.ir import Op, Tensor
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.rearrangement import Rearrangement, find_perm, is_reshape
from placesim.passes.splicing import Splice, rewrite_at

# No exporter writes a longer run, and the limit keeps matching linear in a graph's size.
_LONGEST_RUN = 12
SWAP_HEADS = (0, 2, 1, 3)


def walk_back(index: UseDef, tensor: Tensor, is_link: Callable[[Op], object]) -> Iterator[int]:
    """Yield the positions of the links that lead to a tensor, last first.

    Each link reads the one before it as its first activation, and nothing else reads any of them.
    """
    for _ in range(_LONGEST_RUN):
        at = index.producers.get(tensor.name)
        if at is None or index.sole_reader(tensor) is None or not is_link(op := index.ops[at]):
            return
        yield at
        tensor = first_activation(op)


def first_activation(op: Op) -> Tensor:
    """Return an op's first operand that is no constant, or else its first."""
    return next((each for each in op.inputs if not each.constant), op.inputs[0])


def rearranges(op: Op) -> bool:
    """Return whether an op is a reshape or a plain permute."""
    return is_reshape(op) or find_perm(op) is not None


def _is_inner_alias(index: UseDef, at: int) -> bool:
    op = index.ops[at]
    return (is_reshape(op) or op.operator == "cast") and op.outputs[0].name not in index.returned


def _leads_nowhere(index: UseDef, at: int, depth: int = _LONGEST_RUN) -> bool:
    return all(
        depth and _is_inner_alias(index, reader) and _leads_nowhere(index, reader, depth - 1)
        for reader in index.readers[index.ops[at].outputs[0].name]
    )


def _drop_no_op(index: UseDef, at: int) -> Splice | None:
    """Remove a view or a cast that changes nothing, or that leads nowhere.

    A dropout at inference is of the first sort, and the statistics that a decomposed norm keeps for
    a backward pass are of the second.
    """
    if not _is_inner_alias(index, at):
        return None
    if index.returned and _leads_nowhere(index, at):
        return Splice(index, [at])
    op = index.ops[at]
    x, out = op.inputs[0], op.outputs[0]
    if (x.shape, x.dtype, x.strides, x.constant) != (out.shape, out.dtype, out.strides, False):
        return None
    return Splice(index, [at]).forward(x)


def _merge_reshapes(index: UseDef, at: int) -> Splice | None:
    op = index.ops[at]
    if not is_reshape(op) or not (run := list(walk_back(index, op.inputs[0], is_reshape))):
        return None
    return _rearrange(index, [at, *run])


def _merge_permutes(index: UseDef, at: int) -> Splice | None:
    """Replace the longest run that ends in a permute by fewer permutes, if there is such a run."""
    op = index.ops[at]
    if find_perm(op) is None:
        return None
    run = [at, *walk_back(index, op.inputs[0], rearranges)]
    for length in range(len(run), 0, -1):
        if splice := _rearrange(index, run[:length]):
            return splice
    return None


def _rearrange(index: UseDef, run: list[int]) -> Splice | None:
    """Return the fewest ops that do what a run does, unless those have as many permutes."""
    ops = [index.ops[at] for at in reversed(run)]
    source, result = ops[0].inputs[0], ops[-1].outputs[0]
    ranks = [len(op.outputs[0].shape) for op in ops if op.kind == "transpose"]
    if source.constant or not (net := Rearrangement.of(source, ops)):
        return None
    if not net.is_view and (len(ranks) < 2 or len(net.runs) > max(ranks)):
        return None
    splice = Splice(index, run)
    if net.emit(splice, source, result.shape) is not source:
        splice.name_main("transpose")
    elif result.name in index.returned:
        splice.add("identity", {"x": source})
    else:
        splice.forward(source)
    return splice


def _split_heads(index: UseDef, at: int) -> Splice | None:
    """Match [..., heads * size] -> [batch, length, heads, size] -> [batch, heads, length, size]."""
    op = index.ops[at]
    if find_perm(op) != SWAP_HEADS or not (run := list(walk_back(index, op.inputs[0], is_reshape))):
        return None
    x, (_, heads, _, size) = index.ops[run[-1]].inputs[0], op.outputs[0].shape
    if x.shape[-1:] != (heads * size,):
        return None
    splice = Splice(index, [at, *run])
    splice.add("split_heads", {"x": x}, {"heads": heads}, shape=op.outputs[0].shape)
    return splice


def _merge_heads(index: UseDef, at: int) -> Splice | None:
    """Match [batch, heads, length, size] -> [batch, length, heads, size] -> [..., heads * size]."""
    if (before := _find_permute_before(index, at)) is None:
        return None
    permute, out = index.ops[before], index.ops[at].outputs[0]
    x = permute.inputs[0]
    if find_perm(permute) != SWAP_HEADS or out.shape[-1:] != (x.shape[1] * x.shape[3],):
        return None
    splice = Splice(index, [before, at])
    splice.add("merge_heads", {"x": x}, {"heads": x.shape[1]}, shape=out.shape)
    return splice


def _shuffle_channels(index: UseDef, at: int) -> Splice | None:
    """Match a run that deals an image's channels out to groups, however its axes are merged."""
    if (before := _find_permute_before(index, at)) is None:
        return None
    permute, out = index.ops[before], index.ops[at].outputs[0]
    run = list(walk_back(index, permute.inputs[0], is_reshape))
    if not run or len(out.shape) < 3 or (x := index.ops[run[-1]].inputs[0]).shape != out.shape:
        return None
    net, plain = Rearrangement.of(x, [permute]), Rearrangement.of(x)
    batch, channels = x.shape[:2]
    for groups in (size for size in permute.inputs[0].shape if 1 < size < channels):
        grouped = batch, groups, channels // groups, x.elements // max(batch * channels, 1)
        if plain and not channels % groups and net == plain.permute(grouped, SWAP_HEADS):
            splice = Splice(index, [at, before, *run])
            splice.add("channel_shuffle", {"x": x}, {"groups": groups})
            return splice
    return None


def _find_permute_before(index: UseDef, at: int) -> int | None:
    """Return the permute whose result only the reshape at a position reads."""
    op = index.ops[at]
    return next(walk_back(index, op.inputs[0], find_perm), None) if is_reshape(op) else None


DROP_NO_OPS = rewrite_at("reshape_chain", "view cast", _drop_no_op)
REWRITES = (
    rewrite_at("transpose_chain", "transpose", _merge_permutes),
    rewrite_at("reshape_chain", "view", _merge_reshapes),
    rewrite_at("channel_shuffle", "view", _shuffle_channels),
    rewrite_at("split_heads", "transpose", _split_heads),
    rewrite_at("merge_heads", "view", _merge_heads),
)
