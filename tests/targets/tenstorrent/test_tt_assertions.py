"""TT-NN's assertions on what a file recorded. The verdicts follow from tt-metal's source."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim.ir import Op, Tensor
from placesim.targets.tenstorrent.calls.recorded_calls import read_call
from placesim.targets.tenstorrent.checker.assertions import check_call
from placesim.targets.tenstorrent.checker.calls import Image
from tt import layout

MCAST = "matmul_multi_core_reuse_multi_cast"
LEGAL_2D = {"in0_block_w": 4, "out_subblock_h": 2, "out_subblock_w": 4, "per_core_m": 4}
LEGAL_2D |= {"per_core_n": 4, "transpose_mcast": "false", "fuse_batch": "true"}


def tensor(*shape, memory="dram", sharding="interleaved", grid=(1, 1), shard=None, dtype="bf16"):
    """Return the type of a tiled tensor. `grid` is down and across, and `shard` is in tiles."""
    tiles = math.prod(shape[:-2]) * -(-shape[-2] // 32), -(-shape[-1] // 32)
    down, across = shard or (-(-size // cores) for size, cores in zip(tiles, grid, strict=True))
    memory = "l1" if sharding != "interleaved" else memory
    return (
        f"tensor<{'x'.join(map(str, shape))}x{dtype}, #ttnn.ttnn_layout<(d0, d1) -> (d0, d1), "
        f"<{grid[0]}x{grid[1]}>, memref<{down}x{across}x!ttcore.tile<32x32, {dtype}>, "
        f"#ttnn.buffer_type<{memory}>>, <{sharding}>>>"
    )


def program(name, inputs, out, attributes="", header=""):
    names = [f"%a{at}" for at in range(len(inputs))]
    arguments = ", ".join(f"{name}: {each}" for name, each in zip(names, inputs, strict=True))
    return (
        f"{header}\nfunc.func @main({arguments}) -> {out} {{\n"
        f'  %0 = "ttnn.{name}"({", ".join(names)}) <{{{attributes}}}> '
        f": ({', '.join(inputs)}) -> {out}\n"
        f"  return %0 : {out}\n}}\n"
    )


def config(name, grid=(8, 8), **fields):
    listed = ", ".join(f"{key} = {value}" for key, value in fields.items())
    cores = f"compute_with_storage_grid_size = #ttnn.core_coord<{grid[0]}, {grid[1]}>"
    return f"program_config = #ttnn.{name}_program_config<{cores}, {listed}>"


def square_matmul(a=None, out=None, more="", **fields):
    square = tensor(1024, 1024)
    attributes = config(MCAST, **LEGAL_2D | fields) + more
    return program("matmul", [a or square, square], out or square, attributes)


def batched_matmul(per_core_m):
    fields = {"in0_block_w": 2, "out_subblock_h": 1, "out_subblock_w": 4, "per_core_n": 4}
    attributes = config("matmul_multi_core_reuse", (11, 10), per_core_m=per_core_m, **fields)
    inputs = [tensor(1, 32, 640, 512), tensor(1, 32, 512, 128)]
    return program("matmul", inputs, tensor(1, 32, 640, 128), attributes)


def attention(name="", query=None, chunk=32, **cache):
    keys, out = tensor(2, 4, 384, 64, **cache), tensor(*((1, 2, 8) if name else (2, 8, 384)), 64)
    attributes = "is_causal = true, " + config("sdpa", q_chunk_size=32, k_chunk_size=chunk)
    inputs = [query or out, keys, keys]
    return program(f"scaled_dot_product_attention{name}", inputs, out, attributes)


def conv(conv_config="", slices="l1_full, 0", memory="dram"):
    attributes = (
        "batch_size = 1, input_height = 8, input_width = 64, kernel_size = array<i32: 3, 3>, "
        "padding = array<i32: 1, 1>, stride = array<i32: 1, 1>, conv2d_config = #conv, "
        f"conv2d_slice_config = #ttnn.conv2d_slice_config<{slices}>"
    )
    header = f"#conv = #ttnn.conv2d_config<\n  weights_dtype = bf16{conv_config}\n>"
    inputs = [tensor(1, 1, 512, 32, memory=memory), tensor(1, 1, 288, 32)]
    return program("conv2d", inputs, tensor(1, 1, 512, 32), attributes, header)


def conv3d(c_in_block):
    rows = (
        "tensor<1x2x4x4x96xbf16, #ttnn.ttnn_layout<(d0) -> (d0), <1x1>, memref<32x96xbf16, #dram>>>"
    )
    attributes = (
        "batch_size = 1, input_depth = 2, input_height = 4, input_width = 4, "
        "kernel_size = array<i32: 1, 1, 1>, conv3d_config = #ttnn.conv3d_config<"
        f"c_in_block = {c_in_block}, compute_with_storage_grid_size = #ttcore.grid<2x1>>"
    )
    return program("conv3d", [rows, tensor(96, 96)], rows, attributes)


def norm(x, out=None):
    return program("rms_norm", [x], out or x)


def resharding(last_core, shard):
    spec = f"<[#ttnn.core_range<(0,0), {last_core}>]>, <{shard}>, <row_major>"
    memory = f"memory_config = #ttnn.memory_config<#l1, <height_sharded>, #ttnn.shard_spec<{spec}>>"
    out = tensor(256, 64, sharding="height_sharded", grid=(4, 1))
    return program("to_memory_config", [tensor(256, 64)], out, memory)


def list_rules(result):
    return [each.rule for each in result.failures if each.error == "illegal_config"]


BLOCKS = tensor(1024, 1024, sharding="block_sharded", grid=(8, 8))
ROWS = tensor(1024, 1024, sharding="height_sharded", grid=(32, 1))
IN_FP32 = ", compute_config = #ttnn.device_compute_kernel_config<fp32_dest_acc_en = true>"
CASES = [
    (square_matmul(), None),
    (square_matmul(BLOCKS, BLOCKS), None),
    (square_matmul(more=IN_FP32), "out_subblock_h * out_subblock_w <= 4"),
    (square_matmul(in0_block_w=0), "at least 1"),
    (square_matmul(grid=(9, 8)), "lies within device_grid"),
    (square_matmul(out_block_h=8), "per_core_M % out_block_h == 0"),
    (square_matmul(BLOCKS, in0_block_w=8), "in0_block_w divides the width of shard_a"),
    (square_matmul(BLOCKS, fuse_batch="false"), "needs fuse_batch"),
    (square_matmul(BLOCKS, more=', activation = "relu"'), "excludes activation"),
    (square_matmul(out=BLOCKS, out_subblock_w=2), "out_subblock_w == per_core_N"),
    (square_matmul(out=BLOCKS, out_block_w=2, out_subblock_h=1, out_subblock_w=2), "out_block_w"),
    (square_matmul(out=ROWS), "output of this program is block_sharded"),
    (square_matmul(tensor(2, 512, 1024), BLOCKS, fuse_batch="false"), "the chip hangs"),
    (attention(), None),
    (attention(chunk=48), "k_chunk_size % 32 == 0"),
    (attention(dtype="f32"), "bf16, bfp8_b or bfp4_b"),
    (attention(sharding="height_sharded", grid=(8, 1)), "no operand is sharded"),
    (attention("_decode", chunk=128), None),
    (attention("_decode", chunk=96), "power of two"),
    (attention("_decode", chunk=256), "Sk % k_chunk_size == 0"),
    (attention("_decode", tensor(1, 2, 8, 64, memory="l1")), "the query is height sharded"),
    (attention("_decode", memory="l1"), "are in DRAM"),
    (conv(slices="dram_width, 2"), None),
    (conv(slices="dram_width, 3"), "num_slices <= max_num_slices"),
    (conv(slices="dram_height, 2", memory="l1"), "interleaved in DRAM"),
    (conv(", act_block_h_override = 48"), "act_block_h_override % 32 == 0"),
    (conv(", override_sharding_config = true"), "comes with a grid"),
    (conv3d(48), None),
    (conv3d(64), "C_in % C_in_block == 0"),
    (conv3d(32), "C_in / C_in_block cores"),
    (norm(BLOCKS), None),
    (norm(ROWS), "not height sharded"),
    (norm(BLOCKS, tensor(1024, 1024)), "sharded as the input is"),
    (resharding("(3,0)", "64x64"), None),
    (resharding("(3,0)", "80x64"), "whole tiles"),
    (resharding("(3,0)", "32x64"), "at most num_cores"),
    (resharding("(3,0)", "64x32"), "spans the width"),
    (resharding("(9,0)", "32x64"), "lies within device_grid"),
]


@pytest.mark.parametrize(("text", "rule"), CASES, ids=[str(rule) for _, rule in CASES])
def test_a_call_breaks_only_the_rule_that_it_should(load, text, rule):
    [op] = load(text).ops
    violations = check_call(read_call(op, (8, 8), Image(8, 64)))
    assert [rule in each.rule for each in violations] == ([True] if rule else [])


SIZES = st.sampled_from([0, 1, 2, 3, 8, 32, -1, 10**12])
FIELDS = """in0_block_w out_subblock_h out_subblock_w out_block_h out_block_w per_core_m per_core_n
    fuse_batch transpose_mcast q_chunk_size k_chunk_size subblock_w block_h block_w c_in_block
    c_out_block num_slices act_block_h_override fp32_dest_acc_en shard_spec_cores"""
PAIRS = ("core_grid", "shard_spec_shape", "shard_spec_grid", "layout_grid")


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        dict.fromkeys(FIELDS.split(), SIZES) | dict.fromkeys(PAIRS, st.tuples(SIZES, SIZES))
    ),
    st.sampled_from(["reuse", "mcast_2d", "mcast_in0", "dram_sharded"]),
    st.lists(st.sampled_from([0, 1, 33]), max_size=4),
    st.sampled_from(["interleaved", "height_sharded", "width_sharded", "block_sharded"]),
)
def test_any_config_of_a_plan_gets_a_verdict(attrs, kind, shape, sharding):
    x = Tensor("x", tuple(shape), "bf16", layout=layout("l1", sharding, (2, 2)))
    attention = "scaled_dot_product_attention"
    for name in ("matmul", "conv2d", "conv3d", "rms_norm", attention, f"{attention}_decode"):
        op = Op("op", "unknown", f"ttnn.{name}", (x, x, x), (x,), attrs=attrs | {"program": kind})
        for violation in check_call(read_call(op, (8, 8), Image(8, 8))):
            assert violation.rule in violation.message
            assert violation.source in violation.message


def test_an_illegal_config_does_not_fit_also_from_a_plan(load, tmp_path):
    blocks = {"out_subblock_h": 4, "out_block_h": 2, "out_block_w": 2}
    graph = load(square_matmul(in0_block_w=5, per_core_m=2, per_core_n=2, **blocks))
    placesim.save(graph, tmp_path / "plan.json")
    for model in (graph, placesim.load(tmp_path / "plan.json")):
        result = placesim.simulate(model, "tt-n150")
        assert result.fits is False
        assert list_rules(result) == [
            "Kt % in0_block_w == 0",
            "out_subblock_h * out_subblock_w <= 8",
            "out_block_h % out_subblock_h == 0 and out_block_w % out_subblock_w == 0",
            "the blocks of per_core_M by per_core_N tiles fit compute_with_storage_grid_size",
        ]
        assert "Kt=32, in0_block_w=5" in result.failures[0].message
        assert "matmul_device_operation.cpp" in result.failures[0].message


def test_more_parts_of_matrices_than_cores_do_not_fit(load):
    """tt-metal's issue 54798 has both: 128 blocks give garbage, and 64 the right result."""
    wrong, right = (placesim.simulate(load(batched_matmul(each)), "tt-p150") for each in (5, 10))
    assert (wrong.fits, right.fits) == (False, True)
    assert "blocks=128, num_cores=110" in wrong.failures[0].message


def test_a_layout_on_cores_that_the_chip_lacks_does_not_fit(load):
    cores = "<height_sharded>, core_ranges = <[#ttnn.core_range<(0,0), (10,0)>]>"
    x = tensor(352, 32, sharding="height_sharded", grid=(11, 1)).replace("<height_sharded>", cores)
    graph = load(program("relu", [x], x))
    assert placesim.simulate(graph, "tt-p150").fits
    assert list_rules(placesim.simulate(graph, "tt-n150")) == [
        "the core_ranges lie within device_grid"
    ]


@pytest.mark.parametrize(("name", "rows", "size"), [("all_gather", 128, 4), ("all_reduce", 32, 2)])
def test_a_collective_has_its_group(load, name, rows, size):
    attributes = "cluster_axis = 0 : ui32, num_links = 2 : ui32, topology = #ttcore.topology<ring>"
    text = program(name, [tensor(32, 32)], tensor(rows, 32), attributes)
    [op] = load(f'module attributes {{m = #ttcore.meshes<[<"mesh" = 2x4>]>}} {{{text}}}').ops
    assert op.attrs == {"cluster_axis": 0, "num_links": 2, "topology": "ring", "group_size": size}


@pytest.mark.parametrize("folder", ["ttnn", "op_tables", "op_tables_2025_02", "traces"])
def test_the_vendors_files_break_no_rule(data, folder):
    paths = [*(data / "data" / "tenstorrent" / folder).iterdir()]
    assert paths
    for path in paths:
        if path.name != "ttnn.get_device.md":
            graph = placesim.load(path)
            hardware = "tt-p150" if graph.recording.chip == "blackhole" else "tt-n150"
            assert list_rules(placesim.simulate(graph, hardware)) == [], path.name
