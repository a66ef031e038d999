"""Each kernel's circular buffers, the tables of reshapes, and the verdict that they lead to."""

import io
from collections import Counter
from dataclasses import replace
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import placesim
from placesim.ir.operators import KIND_OF
from placesim.report import simulation, summary
from placesim.targets.tenstorrent.kernels.circular_buffers import size_move
from placesim.targets.tenstorrent.kernels.op_buffers import size_op
from placesim.targets.tenstorrent.kernels.reshape_maps import describe_map
from placesim.targets.tenstorrent.memory.allocator import Allocator
from placesim.targets.tenstorrent.signatures import Operand
from placesim.targets.tenstorrent.storage import TensorSpec
from tt import N150, P150, Net, layout, tracy

PLAIN = {"rules.lowering": "plain"}
# Most of the vendor's reports are from builds that reserve this much of L1.
REPORTED = {"rules.l1_reserved_bytes": 103_712}
OLDER = {"rules.kernels.rms_norm_streams": False}


def one_op(operator, shape, *others, dtype="bf16", out=None, stored=None, **attrs):
    net = Net(*shape, dtype=dtype, layout=stored)
    weights = (replace(net.weight(*each), name=f"w{at}") for at, each in enumerate(others))
    net.op(operator, net.x, *weights, shape=out, layout=stored, **attrs)
    return net


def size(net, *inputs, out=None, chip=N150):
    """Return the buffers of a net's one op, on its own tensors or on those given."""
    [node] = net.simulate(overrides=PLAIN).run.program.nodes
    inputs = inputs or [each.default for each in node.signature.inputs]
    return size_op(chip, node.signature, inputs, [out] if out else node.signature.outputs)


def screen(result):
    console = Console(file=io.StringIO(), width=200)
    console.print(simulation.page(result))
    return console.file.getvalue()


def rows(*shape, dtype="bf16", memory="dram"):
    return TensorSpec(shape, dtype, False, memory)


def tiles(*shape, dtype="bf16", shards=None):
    spec = TensorSpec(shape, dtype)
    return (
        spec._replace(memory="l1", sharding="height_sharded", grid=(shards, 1)) if shards else spec
    )


# The circular_buffer_allocate nodes of tt-xla's reports_for_visualizer/7965a87619ec70dc.
@pytest.mark.parametrize(
    ("kernel", "source", "result", "sizes"),
    [
        ("untilize_with_unpadding", tiles(1, 128), rows(1, 128), [8192, 8192]),
        ("tilize_with_val_padding", rows(8, 128), tiles(8, 128), [8192, 8192]),
        ("untilize", tiles(32, 131072), rows(32, 131072), [135168, 135168]),
        ("typecast", rows(32, 1, dtype="int32"), rows(32, 1, dtype="uint32"), [256, 256]),
        ("reshape", rows(32, 1, dtype="uint32"), rows(1, 32, dtype="uint32"), [256, 144, 256, 144]),
        ("copy", rows(32, dtype="uint32", memory="l1"), rows(32, dtype="uint32"), [128, 256]),
        ("interleaved_to_sharded", tiles(32, 8, 256), tiles(32, 8, 256, shards=32), [8320]),
    ],
)  # fmt: skip
def test_moves_take_what_a_real_run_allocated(kernel, source, result, sizes):
    buffers = size_move(N150, kernel, source, result)
    assert max(buffers.size_bytes, buffers.preferred_bytes) == sum(sizes)


def test_ops_take_what_that_run_allocated():
    lookup = one_op("gather", (64, 2048), (1, 32), out=(1, 32, 2048))
    inputs = rows(131072, 2048), rows(1, 32, dtype="uint32")
    assert size(lookup, *inputs, out=tiles(1, 32, 2048)).size_bytes == 262144 + 128 + 262144
    argmax = one_op("reduce_argmax", (32, 64), out=(32, 1))
    found = rows(32, 1, dtype="uint32")
    assert size(argmax, rows(32, 131072), out=found).size_bytes == 4096 + 32 + 2048 + 2048
    repeat = one_op("tile", (1, 1, 1, 128), out=(1, 8, 1, 128))
    assert size(repeat, rows(1, 1, 1, 128), out=rows(1, 8, 1, 128)).size_bytes == 384 + 384
    update = one_op("cache_update", (32, 4, 128, 256), (1, 32, 4, 256), (32,))
    inputs = tiles(32, 4, 128, 256, dtype="bfp8_b"), tiles(1, 32, 4, 256, shards=32), rows(32)
    assert size(update, *inputs).size_bytes == 17408 + 32768 + 32768 + 278528 + 4096


def test_a_shard_that_is_bound_for_dram_is_staged_whole():
    # tt-metal 54621: a 2048 x 320 shard, whose buffers end at 1,430,656 from a base of 111,488.
    source = tiles(2048, 320 * 7)
    result = source._replace(sharding="width_sharded", grid=(1, 7))
    assert size_move(P150, "interleaved_to_sharded", source, result).size_bytes == 1430656 - 111488


def test_an_rms_norm_that_cannot_stream_takes_what_was_reported():
    # tt-mlir 6754: 1,528,960 B from a base of 103,552, for fp32 values and a bf16 weight.
    x = tiles(32, 4096, dtype="fp32")
    buffers = size(one_op("rms_norm", (32, 4096), (4096,)), x, tiles(4096), out=x)
    assert buffers.older_bytes == 1_528_960 - 103_552
    # In pieces of 28 tiles: the input, two intermediates and the weight, 27 more tiles, 2 scalars.
    assert buffers.size_bytes == 28 * (3 * 4096 + 2048) + 27 * 4096 + 2 * 4096


def test_a_wide_rms_norm_fails_only_in_an_older_tt_metal():
    # tt-metal 36094, which its commit 2cec72bd mended.
    net = one_op("rms_norm", (1, 5120), (5120,), stored=layout(), fp32_dest_acc_en=True)
    result = net.simulate()
    assert result.fits is True
    assert any("before 2026-02-25" in each for each in result.warnings)
    [failure] = net.simulate(overrides=OLDER).failures
    assert failure.error == "cb_over_l1"
    assert "rms_norm_streams=true" in failure.change


def test_the_first_half_of_a_distributed_norm_never_streams():
    # tt-metal 54274, on Blackhole: a width of 4096 needs 1,690,624 B in fp32, and runs in bf16.
    def simulate(in_fp32):
        net = one_op("reduce_sum_square", (32, 4096), out=(32, 32), stored=layout(),
                     fp32_dest_acc_en=in_fp32)  # fmt: skip
        return net.simulate("tt-p150", overrides={"rules.l1_reserved_bytes": 111_616})

    assert "1,690,624 B" in simulate(True).failures[0].message
    assert simulate(False).fits is True


@pytest.mark.parametrize("operator", ["layer_norm", "softmax"])
def test_a_row_too_wide_for_l1_is_streamed(operator):
    short, long, longer = (size(one_op(operator, (32, n))).size_bytes for n in (1024, 2**17, 2**18))
    assert short < long == longer < N150.l1_bank_bytes


def test_a_softmax_keeps_its_row_and_its_exponentials():
    # 32 tiles of each, two blocks of 8 to write, and five scalers and sums.
    assert size(one_op("softmax", (32, 1024))).size_bytes == (2 * 32 + 16 + 5) * 2048


def test_a_slice_off_the_tile_grid_keeps_two_rows():
    def simulate(begin):
        cut = {"begin": (0, begin, 0), "end": (6, begin + 1, 258112), "stride": (1, 1, 1)}
        net = one_op("slice_by_index", (6, 3, 258112), dtype="fp32", out=(6, 1, 258112), **cut)
        return net.simulate(overrides=REPORTED)

    result = simulate(2)  # tt-metal 42882
    assert "grow to 2,168,608 B" in result.failures[0].message
    assert "permute a shorter axis" in result.failures[0].change
    assert "DOES NOT FIT: circular buffers larger than L1" in screen(result)
    assert simulate(0).fits is True


def test_padded_fp32_pairs_run_out_of_dram():
    net = Net(1, 4096, 5, 64, 1, 2, dtype="fp32")  # tt-xla 4761
    net.op("mul", net.x, net.op("neg", net.x))
    [failure] = net.simulate().failures
    assert (failure.error, failure.limit) == ("dram_oom", None)
    assert f"{5 * 2**30:,} B" in failure.message


def test_a_mean_over_an_outer_axis_makes_a_transposed_copy():
    net = one_op("reduce_mean", (1, 4096, 32, 4), out=(1, 1, 32, 1), axes=(1, 3), keep_dims=True)
    assert size(net).scratch == (tiles(1, 32, 4096, 1),)


def test_a_pool_over_a_whole_image_is_a_reduction_and_fits():
    net = Net(1, 8192, 7, 7, dtype="fp32")
    net.op("avg_pool", net.conv(net.x, 8192, kernel=1), shape=(1, 8192, 1, 1))
    assert net.simulate().fits is True


def test_a_kernel_that_is_not_modelled_leaves_the_fit_open_only_if_it_is_wide():
    narrow, wide = (one_op("softmax_backward", (32, n)).simulate() for n in (1024, 16384))
    assert (narrow.fits, wide.fits, wide.complete) == (True, None, True)
    assert any("softmax_backward are not modelled" in each for each in wide.notes)
    assert "circular buffers of softmax_backward" in summary.verdict(wide)


def test_buffers_may_grow_into_l1_small_while_l1_holds_no_tensor():
    allocator, size_bytes = Allocator(N150), N150.l1_bank_bytes + 1024
    assert allocator.check_buffers("op", size_bytes) is None
    allocator.banks["l1"].allocate("x", 32)
    assert allocator.check_buffers("op", size_bytes).error == "cb_clash"


def count_map_entries(source, result):
    """Follow every value of every tile, as reshape_tiled_program_factory.cpp does."""

    def locate(index, shape):
        line, column = divmod(index, shape[2])
        matrix, row = divmod(line, shape[1])
        face = row % 32 // 16 * 2 + column % 32 // 16
        return (matrix, row // 32, column // 32), face * 256 + row % 16 * 16 + column % 16

    runs, last = {}, {}
    for index in range(prod(result)):
        (old, old_place), (new, place) = locate(index, source), locate(index, result)
        if last.get(new) != (old, old_place - 1, place - 1):
            runs.setdefault(new, Counter())[old] += 1
        last[new] = old, old_place, place
    return {tile: len(each) * max(each.values()) for tile, each in runs.items()}


@given(
    st.lists(st.sampled_from([1, 2, 5, 16, 18]), min_size=3, max_size=3), st.permutations(range(3))
)
def test_a_row_of_a_reshapes_table_lists_every_run(sizes, order):
    source, result = tuple(sizes), tuple(sizes[at] for at in order)
    entries = count_map_entries(source, result)
    first = entries[0, 0, 0]
    assert describe_map(source, result).shape == (len(entries), 4 * (first + first % 16))


def test_the_table_of_a_reshape_stays_and_splits_dram():
    def simulate(height):
        net = Net(256, 1280, 720, dtype="fp32", layout=layout())
        x = net.op("relu", net.x, layout=layout())
        x = net.op("reshape", x, shape=(256 * 1280 // height, height, 720), layout=layout())
        net.op("relu", x, layout=layout())
        return net.simulate().memory[0].timeline[-1][1]

    # Heights of 1,280 and 640 are whole tiles, so only the other reshape moves anything.
    tensor, padded = (TensorSpec((256 * 1280 // h, h, 720), "fp32") for h in (640, 16))
    assert simulate(640) == 3 * 12 * tensor.bank_bytes(N150)
    # Each new tile takes 16 rows of two faces from one old tile: 32 runs of 16 B.
    table_bytes = -(-padded.pages // 12) * 32 * 16
    assert simulate(16) == 12 * (
        tensor.bank_bytes(N150) + 2 * padded.bank_bytes(N150) + table_bytes
    )


def test_the_headline_names_a_grid_that_is_too_small():
    net = one_op("relu", (2048, 32), stored=layout("l1", "height_sharded", (64, 1)))
    result, limit = net.simulate("tt-n300"), "shards on 64 cores, beyond the 8x7 grid"
    assert f"tensix l1: DOES NOT FIT: {limit}" in screen(result)
    assert ("Fit", "no", f"because of {limit}") in summary.facts(result)
    assert "Ethernet dispatch: --set rules.grid=8x8" in result.failures[0].change
    assert net.simulate("tt-n300", overrides={"rules.grid": "8x8"}).fits is True


def test_fragmentation_is_named():
    allocator = Allocator(N150)
    bank, third = allocator.banks["dram"], TensorSpec((32 * 12, 32 * 170_000), "bf16")
    for name in "abc":
        bank.allocate(name, third.bank_bytes(N150))
    bank.free("a"), bank.free("c")
    larger = third.with_shape((32 * 12, 32 * 200_000))
    bank.allocate("d", larger.bank_bytes(N150))
    assert allocator.check_tensor("op", "d", larger).limit.startswith("fragmentation (391 MiB")


def test_a_trace_fits_whatever_is_guessed_of_its_shards(write):
    memory = dict.fromkeys(("INPUT_0_MEMORY", "OUTPUT_0_MEMORY"), "DEV_0_L1_HEIGHT_SHARDED")
    row = "UnaryDeviceOperation", 1000, [(4096, 1024)] * 2, memory | {"CORE COUNT": 4}
    result = placesim.simulate(placesim.load(write(tracy(row), "ops.csv")), "tt-n150")
    assert result.fits is True
    assert all(use.peak_bytes <= use.capacity_bytes for use in result.memory)


SIZES = st.sampled_from([1, 3, 32, 50, 4096, 100_000])


@given(
    st.tuples(SIZES, SIZES),
    st.sampled_from(["bf16", "fp32", "bfp8_b"]),
    st.sampled_from([N150, P150]),
)
def test_a_change_of_layout_always_finds_room_in_an_empty_l1(shape, dtype, chip):
    tiled = TensorSpec(shape, dtype)
    for kernel, ends in (
        ("untilize", (tiled, tiled.in_rows())),
        ("tilize", (tiled.in_rows(), tiled)),
    ):
        buffers = size_move(chip, kernel, *ends)
        assert 0 < buffers.size_bytes <= min(buffers.preferred_bytes, chip.l1_bank_bytes)


RELU = one_op("relu", (32, 32)).simulate(overrides=PLAIN).run.program.nodes[0].signature
SPECS = st.builds(
    TensorSpec,
    st.lists(st.sampled_from([0, 1, 3, 32, 70, 4096]), max_size=5).map(tuple),
    st.sampled_from(["bf16", "fp32", "uint8"]),
    st.booleans(),
    st.sampled_from(["dram", "l1"]),
    st.sampled_from(["interleaved", "height_sharded"]),
    st.just((1, 1)),
)
SETTINGS = st.dictionaries(
    st.sampled_from(["axis", "axes", "begin", "stride", "pad", "groups", "k"]),
    st.sampled_from([-9, 0, 3, 2**40, "x", (), (1,), (-7, 0, 40)]),
    max_size=3,
)


@given(st.lists(SPECS, min_size=2, max_size=4), SETTINGS, st.sampled_from(["free", "recorded"]))
def test_any_operands_give_every_operator_a_size(specs, settings, mode):
    inputs, outputs = specs[1:], (specs[0],)
    for operator, kind in KIND_OF.items():
        signature = RELU._replace(operator=operator, kind=kind, mode=mode, outputs=outputs)
        signature = signature._replace(
            inputs=tuple(map(Operand, inputs)), settings=tuple(settings.items())
        )
        assert min(size_op(N150, signature, inputs, outputs)[:4]) >= 0


def test_a_comparison_names_the_limit_that_failed():
    net = one_op("relu", (2048, 32), stored=layout("l1", "height_sharded", (64, 1)))
    comparison = placesim.compare(net.graph(), ["tt-n300"], plan=False)
    assert "tt-n300 fails on shards on 64 cores, beyond the 8x7 grid" in comparison.verdict
