"""Convs, pools and their halos. Sizes are worked out by hand from tt-metal's source."""

from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim.errors import PlacesimError
from placesim.ir import ConvDims, Graph, Tensor
from placesim.ir.builder import make_op
from placesim.targets import load_target
from placesim.targets.tenstorrent.calls.legality import find_violations
from placesim.targets.tenstorrent.selection.candidates import list_candidates
from tests.tt import Net


def lowered_by(lowering, hw="tt-n150"):
    return load_target(hw, overrides={"rules.lowering": lowering})


TUNED, PLAIN, COMPILED = map(lowered_by, ("tuned", "plain", "tt-mlir"))
P150 = lowered_by("tuned", "tt-p150")
BF16, BFP8 = 2048, 1088


def conv(shape, channels, kernel, stride=1, bias=False, groups=1, dtype="bf16", out=None):
    """Return a graph of one conv whose padding keeps the size, unless `out` gives another."""
    batch, given, *size = shape
    kernel, stride = (
        (each,) * len(size) if isinstance(each, int) else each for each in (kernel, stride)
    )
    out = out or tuple(-(-side // step) for side, step in zip(size, stride, strict=True))
    dims = ConvDims(
        batch=batch,
        in_channels=given,
        out_channels=channels,
        in_size=tuple(size),
        out_size=out,
        kernel=kernel,
        groups=groups,
        transposed=prod(out) > prod(size),
    )
    x, y = Tensor("x", shape, dtype), Tensor("y", (batch, channels, *out), dtype)
    operands = [
        ("x", x),
        ("weight", Tensor("w", (channels, given // groups, *kernel), dtype, True)),
    ]
    operands += [("bias", Tensor("b", (channels,), dtype, True))] if bias else []
    op = make_op("conv", "conv", "conv", operands, [y], {"strides": stride}, dims=dims)
    return Graph("one", (op,), (x,), (y,))


def max_pool(shape, kernel, stride):
    net = Net(*shape)
    out = (*shape[:2], *(-(-side // stride) for side in shape[2:]))
    net.op("max_pool", net.x, shape=out, kernel_sizes=(kernel, kernel), strides=(stride, stride))
    return net.graph()


def describe(graph, target, where=None):
    """Return the signature and the inputs of an op, between two flat images if `where` is set."""
    [node] = target.describe(graph, target.fuse(graph, ["tensix"]), ())
    signature = node.signature._replace(transform=())
    inputs = [each.default for each in signature.inputs]
    if where is None:
        inputs[0] = inputs[0].with_shape(graph.inputs[0].shape)
        return signature, inputs
    first, *others = signature.inputs
    layout = target.knobs.to_config(target.knobs.parse(where)).layout
    inputs[0] = inputs[0].with_memory_config(layout, target.chip)
    return signature._replace(inputs=(first._replace(transform=()), *others)), inputs


def select(graph, pin="", where="dram", target=PLAIN):
    config = target.knobs.to_config(target.knobs.parse(pin))
    return target.select(*describe(graph, target, where), config)


def names(sequence):
    return [launch.kernel for launch in sequence.launches]


LAYER1 = conv((16, 64, 56, 56), 64, 3, bias=True)
LAYER3 = conv((16, 256, 14, 14), 256, 3, bias=True)


@pytest.mark.parametrize(
    ("graph", "pin", "tiles"),
    [
        # Blocks of 14 x 6 in rows and in tiles, all 18 x 2 weights, and the bias.
        (LAYER1, "height_sharded:56 act_block_h:14", 84 + 84 + 36 + 2),
        (LAYER1, "height_sharded:56 act_block_h:14 double_buffer:1", 168 + 84 + 36 + 2),
        # One block has the whole shard, and then only one row of the kernel is held.
        (LAYER1, "height_sharded:56", 168 + 168 + 12 + 2),
        # Each reader holds a line of 2 x 18, and 4 lines of 192 x (1 + 8 x 3) values more.
        (LAYER1, "height_sharded:56 act_block_h:14 activation_reuse:1", 2 * 55 + 252 + 36 + 2),
        # A core has 32 channels, and the rows share the buffer of the multicast.
        (LAYER3, "block_sharded:8x7", 42 + 42 + 3 + 1),
        (LAYER3, "block_sharded:8x7 full_inner_dim:1 double_buffer:1", 252 + 126 + 18 + 1),
        (LAYER3, "by_width act_block_h:2 slices:1", 18 + 18 + 18 + 9 + 1),
        # All 4 taps of 2 tiles, in rows, in tiles and as weights.
        (conv((1, 64, 2048), 64, 4, groups=64), "", 3 * 8),
    ],
)
def test_the_circular_buffers_of_a_conv(graph, pin, tiles):
    assert select(graph, pin).main.buffer_bytes == tiles * BF16 + 64


def test_block_floats_need_a_buffer_of_their_own_for_the_rows():
    sequence = select(conv((16, 256, 14, 14), 256, 3, dtype="bfp8_b"), "block_sharded:8x7")
    weights = 3 * sequence.program_config.weights.page_bytes
    assert sequence.main.buffer_bytes == 42 * BF16 + (42 + 42) * BFP8 + weights + 64


def test_the_circular_buffers_of_a_pool_and_its_halo():
    sequence = select(max_pool((16, 64, 112, 112), 3, 2), "", "height_sharded", TUNED)
    halo, pool = sequence.launches[0], sequence.main
    # Two readers each have two rows of 2 untilized tiles. Padding and tables take less than one.
    assert (halo.kernel, halo.buffer_bytes // BF16) == ("halo", 2 * 4)
    # The factor twice, the clearing value, two windows for each reader, and a row to tilize.
    assert pool.buffer_bytes // BF16 == 2 + 1 + 4 + 2


def test_a_sharded_input_keeps_its_grid_unless_it_is_told_another():
    kept = select(LAYER1, "", "height_sharded:49")
    assert (kept.main.counters.cores, names(kept)[:2]) == (49, ["halo", "conv2d"])
    moved = select(LAYER1, "height_sharded:56", "height_sharded:49")
    assert (moved.main.counters.cores, names(moved)[0]) == (56, "reshard")
    assert moved.program_config.options.overrides_grid


def test_a_grid_is_overridden_only_where_ttnn_would_take_another():
    """1,568 rows of tiles fill 63 cores, but in whole blocks of 14 they fill 56."""
    pins = "height_sharded:63 act_block_h:1", "height_sharded:56 act_block_h:14"
    own = [select(LAYER1, pin).program_config.options.overrides_grid for pin in pins]
    other = select(LAYER1, "height_sharded:56 act_block_h:1").program_config.options
    assert (own, other.overrides_grid) == ([False, False], True)


def test_the_columns_of_an_output_are_not_the_users_to_choose():
    sequence = select(LAYER3, "block_sharded:4x7")
    assert (sequence.program_config.grid, names(sequence)[-1]) == ((7, 8), "reshard")


def test_tiles_pad_a_thin_image_to_32_channels_and_slices_to_8():
    stem = conv((1, 3, 224, 224), 64, 7, 2)
    whole, sliced = (select(stem, f"by_height slices:{count}") for count in (1, 2))
    assert (whole.program_config.block_w, sliced.program_config.block_w) == (7, 2)


def test_the_fold_gives_the_first_conv_of_the_vendors_resnet():
    """tt-metal's model runs a 4 x 4 conv over 115 x 115 pixels of 16 channels."""
    stem = conv((16, 3, 224, 224), 64, 7, 2, bias=True, dtype="bfp8_b")
    sequence = select(stem, "height_sharded fold:1 act_block_h:49 activation_reuse:1", None, TUNED)
    kernel = sequence.program_config
    assert (kernel.window.height[:4], kernel.window.in_channels) == ((115, 112, 4, 1), 16)
    assert (kernel.fold.padding, kernel.fold.cores) == ((3, 3, 3, 3, 0, 1), 64)
    assert [names(sequence).count(each) for each in ("pad", "transpose", "permute")] == [2, 2, 2]


@pytest.mark.parametrize(
    ("graph", "pin", "message"),
    [
        (LAYER1, "fold:1", "fold needs a square image"),
        (LAYER1, "by_block activation_reuse:1", "needs by_height"),
        (LAYER1, "by_height act_block_h:1 activation_reuse:1", "over the 2 tiles"),
        (conv((1, 32, 64, 64), 32, 3, 2), "activation_reuse:1", "no stride"),
        (conv((1, 64, 2048), 64, 4, groups=64), "by_block", "only by_height"),
        (conv((1, 96, 4, 8, 8), 64, 3), "c_in_block:64", "divide the 96"),
        (conv((1, 96, 4, 8, 8), 64, 3), "c_in_block:48", "27 taps must fill whole tiles"),
        (conv((1, 32, 4, 8, 8), 384, 3), "c_out_block:384", "multiple of 8"),
    ],
)
def test_a_pin_that_ttnn_would_refuse_is_an_error(graph, pin, message):
    with pytest.raises(PlacesimError, match=message):
        select(graph, pin)


def test_the_compiler_keeps_the_tables_out_of_l1_small():
    decoder = conv((1, 128, 720, 1280), 128, 3)
    plain, compiled = (select(decoder, target=each).launches for each in (PLAIN, COMPILED))
    assert [each.kernel for each in plain if each.small_bytes] == ["halo", "conv2d"]
    assert [each.kernel for each in compiled if each.small_bytes] == []


def test_a_transposed_conv_has_a_table_entry_for_each_pixel():
    """A core has 4,096 output pixels, which come from 1,024 that each lie between zeros."""
    sequence = select(conv((1, 32, 256, 256), 32, 2, 2, out=(512, 512)), "by_height act_block_h:1")
    [halo] = (each for each in sequence.launches if each.kernel == "halo")
    assert 1024 * (4 + 6) < halo.small_bytes < 1536 * (4 + 6)


def test_a_patch_embedding_in_3d_overflows_until_its_channels_are_cut():
    """tt-mlir's issue 8981 reports 2,240,288 B, on a build that reserved 104,224."""
    graph = conv((1900, 3, 2, 16, 16), 1152, (2, 16, 16), (2, 16, 16), bias=True)
    assert select(graph, target=COMPILED).main.buffer_bytes == 2_240_288 - 104_224
    [failure] = placesim.simulate(graph, "tt-n150").failures
    assert (failure.error, "c_in_block:16" in failure.change) == ("cb_over_l1", True)
    assert select(graph).program_config.blocks.c_in == 16  # TT-NN's own default.


def test_a_larger_batch_is_not_faster():
    def time_ms(batch):
        graph = placesim.load("zoo:resnet18", dims={"batch": batch})
        return placesim.simulate(graph, "tt-n150", overrides={"rules.lowering": "plain"}).latency_ms

    assert time_ms(2) < time_ms(3)


@st.composite
def window_ops(draw):
    sides, channels = st.sampled_from([7, 16, 56, 200]), st.sampled_from([3, 24, 64, 320, 1024])
    side, given, batch = draw(sides), draw(channels), draw(st.sampled_from([1, 2, 16]))
    shape = batch, given, side, draw(st.just(side) | sides)
    kernel, stride = draw(st.sampled_from([(1, 2), (2, 2), (3, 1), (3, 2), (7, 2)]))
    kind, dtype = draw(st.integers(0, 6)), draw(st.sampled_from(["bf16", "bfp8_b", "fp32"]))
    if kind == 0:
        return max_pool(shape, max(kernel, 2), stride)
    shape = {1: (batch, given, 4, *shape[2:]), 2: shape[:3]}.get(kind, shape)
    if kind == 2:
        return conv(shape, given, 4, groups=given, dtype=dtype)
    out = (2 * shape[2], 2 * shape[3]) if kind == 3 else None
    return conv(shape, draw(channels), kernel, stride, draw(st.booleans()), dtype=dtype, out=out)


@settings(max_examples=60)
@given(
    window_ops(),
    st.sampled_from([TUNED, P150, COMPILED]),
    st.sampled_from([None, "dram", "l1", "height_sharded", "width_sharded", "block_sharded"]),
)
def test_each_candidate_is_legal_and_its_words_give_it_again(graph, target, where):
    (signature, inputs), knobs = describe(graph, target, where), target.knobs
    for config in (
        knobs.to_config(knobs.parse("")),
        *list_candidates(target.chip, signature, inputs, True),
    ):
        sequence = target.select(signature, inputs, config)
        assert not find_violations(sequence, graph.ops[0])
        assert [each[:2] for each in sequence.outputs] == [each[:2] for each in signature.outputs]
        assert all(prod(each.grid) <= target.chip.cores for each in sequence.slots)
        words = knobs.to_config(knobs.parse(knobs.format(sequence.config)))
        again = target.select(signature, inputs, words)
        assert [each.counters for each in again.launches] == [
            each.counters for each in sequence.launches
        ]
