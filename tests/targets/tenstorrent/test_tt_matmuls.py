"""Matmul programs: TT-NN's defaults, legal plans, their buffers, and what they cost."""

import random
from dataclasses import replace
from math import prod

import pytest

import placesim
from placesim.errors import PlacesimError
from placesim.targets.tenstorrent.kernels import matmul
from placesim.targets.tenstorrent.kernels.matmul import Matmul, Program
from placesim.targets.tenstorrent.kernels.matmul_counters import count_matmul
from placesim.targets.tenstorrent.kernels.matmul_defaults import plan_default
from placesim.targets.tenstorrent.storage import TensorSpec
from tt import N150, P150, Net, kernels, layout, one_matmul

PLAIN = {"rules.lowering": "plain"}


def describe(m, k, n, stack=1, batch=1, weights="bf16", a=(), out=(), **more):
    """Return a matmul of sizes in tiles. `a` and `out` have a memory, a sharding and a grid."""
    rows = (batch * stack, 32 * m)
    return Matmul(
        batch,
        stack * m,
        k,
        n,
        TensorSpec((*rows, 32 * k), "bf16", True, *a),
        TensorSpec((batch, 32 * k, 32 * n), weights),
        TensorSpec((*rows, 32 * n), "bf16", True, *out),
        "HiFi2",
        stack=stack,
        **more,
    )


def count_dram_bytes(chip, mm, program):
    return count_matmul(chip, mm, program).dram_bytes


# The cores and the in0_block_w that the vendor's reports show for matmuls without a config.
@pytest.mark.parametrize(
    ("chip", "mm", "cores", "block_k"),
    [
        (N150, describe(1, 128, 192, stack=32, weights="bfp8_b"), 64, 2),  # Llama 3.1 8B
        (P150, describe(16, 2, 16, batch=12), 64, 1),  # ALBERT's scores
        (P150, describe(32, 88, 256), 88, 8),  # Gemma 4
        (P150, describe(4, 64, 160), 80, 2),  # North Mini
        (P150, describe(1, 256, 320, weights="bfp4_b", a=["l1"], out=["l1"]), 107, 2),  # Llama 70B
    ],
)
def test_the_default_program_is_the_one_that_ttnn_ran(chip, mm, cores, block_k):
    program = plan_default(chip, mm)
    assert (prod(program.grid), program.block_k) == (cores, block_k)


def test_a_wide_output_in_l1_has_too_many_blocks_for_any_default_but_the_last_resort():
    # 4,008 tiles across are 251 blocks of 16, and there are 64 cores.
    assert plan_default(N150, describe(1, 128, 4008, out=["l1"])).kind == "multi_core"
    assert plan_default(N150, describe(1, 128, 4008)).kind == "mcast_in0"


def test_the_default_reads_the_weights_for_each_matrix_and_a_config_reads_them_once():
    mm = describe(1, 128, 448, stack=32)
    others_bytes, weight_bytes = 32 * (128 + 448) * 2048, 128 * 448 * 2048
    default, folded = plan_default(N150, mm), matmul.plan_program(N150, mm, "mcast_in0", (1, 64))
    assert (default.fuses_batch, folded.fuses_batch) == (False, True)
    assert count_dram_bytes(N150, mm, default) == others_bytes + 32 * weight_bytes
    assert count_dram_bytes(N150, mm, folded) == others_bytes + weight_bytes


def test_llamas_unfolded_projection_takes_as_long_as_was_measured():
    # [32, 32, 4096] x [4096, 4096] in bfp8_b took 3.07 ms on Wormhole.
    net = Net(32, 32, 4096)
    net.matmul(net.x, 4096)
    result = net.simulate(overrides=PLAIN | {"weights": "bfp8_b"})
    assert result.latency_ms == pytest.approx(3.07, rel=0.25)


def test_every_plan_has_blocks_that_divide_and_cores_that_exist():
    pick = random.Random(0).choice
    for _ in range(400):
        chip, kind = pick([N150, P150]), pick(["mcast_2d", "mcast_in0", "mcast_in1", "reuse"])
        batch = pick([2, 7, 96, 256]) if kind == "reuse" else 1
        m, k, n = (pick([1, 2, 3, 12, 35, 96, 192]) for _ in "mkn")
        grid = matmul.choose_grid(chip, kind)
        is_sharded = batch == 1 and pick([True, False])
        out = ("l1", matmul.SHARDING_OF[kind], grid) if is_sharded else ()
        mm = describe(m, k, n, batch=batch, out=out, in_fp32=pick([True, False]))
        p = matmul.plan_program(chip, mm, kind, grid, most_m=pick([0, 4]))
        assert k % p.block_k == p.block_m % p.sub_m == p.block_n % p.sub_n == 0
        assert p.per_m % p.block_m == p.per_n % p.block_n == 0
        assert p.sub_m * p.sub_n <= (4 if mm.in_fp32 else 8)
        assert p.grid[0] <= grid[0]
        assert p.grid[1] <= grid[1]
        if is_sharded:
            assert p.block_n == p.per_n or p.block_m == 1
            assert p.sub_n == p.per_n or p.sub_m == 1
        if kind == "reuse":
            assert (max(m, p.per_m) % min(m, p.per_m), p.per_n) == (0, n)
            assert p.per_m * p.grid[0] == batch * m


def test_256_small_matmuls_are_dealt_out_whole():
    net = Net(256, 32, 64)
    other = net.op("relu", net.weight(256, 64, 32))
    net.op("softmax", net.op("matmul", net.x, other, shape=(256, 32, 32), name="mm"))
    for pin in ("reuse", "reuse height_sharded", "reuse height_sharded:64"):
        result = placesim.tile(net.graph(), "tt-p150", pins={"mm": pin})
        [config] = (op.chosen.config for op in result.ops if op.name == "mm")
        assert 256 % int(config.partition("per_core_M=")[2].partition(",")[0]) == 0


def test_a_sharded_output_that_needs_a_small_block_gets_one_of_one_row():
    mm = describe(192, 192, 128, out=("l1", "block_sharded", (10, 11)))
    program = matmul.plan_program(P150, mm, "mcast_2d", (10, 11), 32, True)
    assert (program.per_m, program.per_n, program.block_m) == (20, 12, 1)


@pytest.mark.parametrize(
    ("shape", "pin", "rule"),
    [
        ((4, 64, 256), "reuse", "reuse needs a second operand for each matrix"),
        ((64, 256), "mcast_2d in0_block_w:3", "does not divide the sum's 8 tiles"),
        ((64, 256), "dram_sharded", "at most 32 rows"),
        ((32, 256), "dram_sharded in0_cores:3", "does not divide the sum's 8 tiles"),
        ((32, 256), "dram_sharded in0_cores:4 in0_block_w:4", "each shard's 2 tiles"),
        ((32, 256), "dram_sharded splits:17", "splits:17 is more than 16"),
    ],
)
def test_a_pin_that_cannot_be_legal_names_the_rule(shape, pin, rule):
    net = Net(*shape)
    net.matmul(net.x, 512, name="mm")
    with pytest.raises(PlacesimError, match=rule):
        net.simulate(pins={"mm": pin}, overrides=PLAIN)


def test_partial_sums_need_a_buffer_only_where_the_packer_adds_them_up_in_another_format():
    mm = describe(8, 8, 8)
    mm = mm._replace(out=mm.out._replace(dtype="bfp8_b"))
    three_or_more, two = (Program("mcast_2d", (2, 4), 4, 2, 4, 2, k) for k in (2, 4))
    operand_bytes, out_bytes = (4 + 2) * 2 * 2048, 8 * 1088
    assert matmul.count_buffer_bytes(mm, three_or_more) == 2 * operand_bytes + out_bytes + 8 * 2048
    assert matmul.count_buffer_bytes(mm, two) == 4 * operand_bytes + out_bytes
    unpacked = mm._replace(accumulates_in_l1=False)
    assert matmul.count_buffer_bytes(unpacked, three_or_more) == 2 * operand_bytes + out_bytes


def test_a_height_sharded_operand_is_copied_whole_unless_one_block_takes_all_of_it():
    mm = describe(128, 8, 2, a=("l1", "height_sharded", (64, 1)))
    whole, halves = (Program("mcast_in1", (64, 1), 2, 2, 2, 2, k) for k in (8, 4))
    assert matmul.count_buffer_bytes(mm, whole) == (8 * 2 + 4) * 2048
    assert matmul.count_buffer_bytes(mm, halves) == (2 * 8 + 2 * 4 * 2 + 4) * 2048


def test_only_a_program_config_fuses_an_activation():
    net = one_matmul(256, 256, 256)
    net.op("gelu", net.ops[0].outputs[0])
    own = [
        kernels(net.simulate(pins=pins, overrides=PLAIN))[0]["mm"]
        for pins in ({}, {"mm": "mcast_2d"})
    ]
    assert own == [("matmul", "unary"), ("matmul",)]


def test_an_lm_head_is_split_until_its_blocks_fit():
    # Whole, a bank's 334 tiles across would take 334 x (3 x 1,088 + 2,048) B of a core's 1.3 MB.
    net, overrides = one_matmul(32, 4096, 128_256), PLAIN | {"weights": "bfp8_b"}
    whole, split = (
        net.simulate(pins={"mm": pin}, overrides=overrides)
        for pin in ("dram_sharded splits:1", "dram_sharded")
    )
    assert (whole.fits, split.fits) == (False, True)
    assert kernels(split)[0]["mm"] == ("matmul", "sharded_to_interleaved") * 4 + ("concat",)
    # The vendor measures 239 to 261 GB/s for weights that are sharded over the banks.
    assert 128 * 4008 * 1088 / split.latency_ms / 1e6 == pytest.approx(250, rel=0.2)


def test_a_files_config_is_costed_as_it_is_written():
    def time_ms(**config):
        net = Net(8, 64, 1024, layout=layout())
        weight = replace(net.weight(1024, 8192), layout=layout())
        config |= {"program": "mcast_in0", "in0_block_w": 4, "per_core_n": 4, "core_grid": (8, 8)}
        net.op("matmul", net.x, weight, shape=(8, 64, 8192), layout=layout(), **config)
        return net.simulate().latency_ms

    # Eight passes over 16.8 MB of weights cannot beat 288 GB/s, and one pass is far quicker.
    assert time_ms(per_core_m=2, fuse_batch=False) > 8 * 16.8 / 288
    assert time_ms(per_core_m=16, fuse_batch=True) < 6 * 16.8 / 288


def test_thin_blocks_along_rows_of_eight_tiles_reach_two_of_blackholes_eight_banks():
    mm = describe(8192, 8, 1)
    thin, deep = (matmul.plan_program(P150, mm, "mcast_in1", (110, 1), k, True) for k in (1, 8))
    assert count_matmul(P150, mm, thin).conflict_bytes == 3 * 8192 * 8 * 2048
    assert count_matmul(P150, mm, deep).conflict_bytes == 0


def test_the_reader_zeroes_the_end_of_a_ragged_k_in_each_row():
    # CLIP's 12 heads have 19 keys, which leave 13 columns of a tile to fill.
    mm = describe(1, 1, 2, batch=12)
    mm = mm._replace(a=mm.a.with_shape((12, 19, 19)))
    assert count_matmul(P150, mm, plan_default(P150, mm)).reader.paddings == 12 * 13 / 32
