"""Caches, tables and experts cost the part of them that is touched, in MLIR and in traces."""

from math import prod

import pytest

import placesim
from tt import tracy

TILE_BYTES = 2048
LAYOUT = "#ttnn.ttnn_layout<(d0, d1) -> (d0, d1), <1x1>, memref<1x1x!ttcore.tile<32x32, bf16>, #dram>, <interleaved>>"  # noqa: E501


def bf16(*shape, dtype="bf16"):
    return f"tensor<{'x'.join(map(str, shape))}x{dtype}>"


def i32(*shape):
    return bf16(*shape, dtype="si32")


def program(dialect, op, operands, result=None, attrs=""):
    """Return a function of one op. One without a result writes into its first operand."""
    if dialect == "ttnn":
        *operands, result = (each and f"{each[:-1]}, #tiles>" for each in (*operands, result))
    names = [f"%a{at}" for at in range(len(operands))]
    call = f'"{dialect}.{op}"({", ".join(names)}) <{{{attrs}}}> : () -> {result or "()"}'
    return f"""#dram = #ttnn.buffer_type<dram>
    #tiles = {LAYOUT}
    func.func @main({", ".join(map(": ".join, zip(names, operands, strict=True)))}) {{
      {"%r = " if result else ""}{call}
      return {"%r" if result else "%a0"}
    }}"""


def count(graph):
    result = placesim.simulate(graph, "tt-p150")
    assert result.complete
    return result.run.program.sequences[0].main.counters


@pytest.fixture(params=["ttir", "ttnn"])
def count_op(request, load):
    return lambda *given: count(load(program(request.param, *given)))


def test_paged_attention_reads_the_blocks_of_its_page_table(count_op):
    def attend(blocks):
        query, pool = bf16(1, 32, 32, 128), bf16(blocks, 8, 32, 128)
        operands = query, pool, pool, i32(32, 32), i32(32)
        return count_op("paged_scaled_dot_product_attention_decode", operands, query)

    small, large = attend(1024), attend(32768)
    # 32 users have 32 blocks of 8 heads each, for keys and for values.
    assert small.dram_bytes == 2 * (2 * 32 * 32 * 8 * 32 * 128 + 2 * 32 * 32 * 128)
    assert small == large


@pytest.mark.parametrize(
    ("op", "update", "indices"),
    [
        ("fill_cache", (1, 8, 64, 128), ()),
        ("paged_fill_cache", (1, 8, 64, 128), (i32(1, 2),)),
    ],
)
def test_an_update_moves_only_what_is_new(count_op, op, update, indices):
    counters = count_op(op, (bf16(4096, 8, 64, 128), bf16(*update), *indices))
    assert counters.dram_bytes == 2 * 2 * prod(update)


def test_an_embedding_reads_only_its_rows(count_op):
    counters = count_op("embedding", (i32(1, 64), bf16(128_000, 256)), bf16(1, 64, 256))
    assert counters.dram_bytes == pytest.approx(2 * 2 * 64 * 256, abs=8192)


def test_a_sparse_matmul_reads_the_experts_that_are_set(count_op):
    operands = bf16(1, 1, 32, 256), bf16(1, 128, 256, 512), bf16(1, 1, 1, 128)
    counters = count_op("sparse_matmul", operands, bf16(1, 1, 1, 128, 32, 512), "nnz = 4 : i64")
    assert counters.flops == 2 * 4 * 32 * 256 * 512
    assert counters.dram_bytes == 4 * 2 * (32 * 256 + 256 * 512 + 32 * 512)


def test_fused_experts_count_their_three_matmuls(count_op):
    # 32 tokens choose 4 of 32 experts each, and this device has 4 of them.
    routing = i32(32, 4), bf16(32, 4), i32(8, 32)
    operands = bf16(32, 256), *routing, bf16(1, 4, 256, 1024), bf16(1, 4, 512, 256)
    counters = count_op("moe_compute", operands, bf16(4, 32, 256))
    assert counters.weight_bytes == 4 * 3 * 256 * 512 * 2


def test_a_grouped_matmul_of_a_framework_reads_one_expert_for_each_row(load):
    x, weight, out = (f"!torch.vtensor<{s},bf16>" for s in ([8, 256], [128, 256, 512], [8, 512]))
    text = f"""func.func @main(%x: {x}, %w: {weight}, %o: !torch.vtensor<[128],si32>) {{
      %0 = torch.operator "torch.aten._grouped_mm"(%x, %w, %o) : () -> {out}
      return %0
    }}"""
    assert count(load(text.replace(", 256", ",256").replace(", 512", ",512"))).weight_bytes == (
        8 * 256 * 512 * 2
    )


def test_a_traced_sparse_matmul_reads_the_experts_that_are_set(load):
    cells = {"ATTRIBUTES": "{'nnz': '4'}", "INPUT_1_Z": 128, "OUTPUT_0_Z": 128}
    shapes = (32, 256), (256, 512), (1, 128), (32, 512)
    counters = count(load(tracy(("SparseMatmulDeviceOperation", 9000, shapes, cells))))
    assert counters.weight_bytes == 4 * 256 * 512 * 2


@pytest.mark.parametrize(
    ("code", "caches"), [("PagedUpdateCache", 1), ("PagedFusedUpdateCache", 2)]
)
def test_a_traced_update_moves_only_what_is_new(load, code, caches):
    shapes = [(65536, 128), (32, 128)] * caches + [(65536, 128)]
    counters = count(load(tracy((f"{code}DeviceOperation", 9000, shapes))))
    assert counters.dram_bytes == caches * 2 * 4 * TILE_BYTES


def test_traced_paged_attention_does_not_grow_with_its_pool(load):
    def attend(blocks):
        cells = {f"INPUT_{at}_W": blocks for at in (1, 2)} | {"INPUT_3_DATATYPE": "INT32"}
        shapes = *[(32, 128)] * 3, (1, 16), (32, 128)
        return count(load(tracy(("SdpaDecodeDeviceOperation", 9000, shapes, cells))))

    assert attend(64) == attend(4096)
    assert attend(64).dram_bytes == (2 * 16 + 2) * 4 * TILE_BYTES
