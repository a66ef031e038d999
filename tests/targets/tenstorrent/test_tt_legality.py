"""Whatever the planner proposes or chooses passes the checker, and so does what is printed."""

import ast
import math
import random
from dataclasses import replace

import pytest

import placesim
from placesim.ir.builder import make_op
from placesim.targets.tenstorrent.calls.planned_calls import describe_calls
from placesim.targets.tenstorrent.calls.ttnn_arguments import format_arguments
from placesim.targets.tenstorrent.checker.assertions import check_call
from placesim.targets.tenstorrent.checker.calls import Config, Cores, ShardSpec
from placesim.targets.tenstorrent.selection import kernel_selection
from tt import Net, layout

GRID = "compute_with_storage_grid_size"
BLOCKS = f"{GRID} in0_block_w out_subblock_h out_subblock_w per_core_M per_core_N"
MCAST = "out_block_h out_block_w fused_activation"
# The keywords that each class needs and those that it may have, from tt-metal's *_nanobind.cpp.
KEYWORDS = {
    "MatmulMultiCoreReuseProgramConfig": (BLOCKS, ""),
    "MatmulMultiCoreReuseMultiCastProgramConfig": (
        f"{BLOCKS} transpose_mcast",
        f"{MCAST} fuse_batch",
    ),
    "MatmulMultiCoreReuseMultiCast1DProgramConfig": (f"{BLOCKS} fuse_batch mcast_in0", MCAST),
    "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig": (
        "in0_block_w per_core_M per_core_N",
        "fused_activation",
    ),
    "WormholeComputeKernelConfig": (
        "math_fidelity",
        "math_approx_mode fp32_dest_acc_en packer_l1_acc",
    ),
    "Conv2dConfig": (
        "",
        """weights_dtype activation deallocate_activation reallocate_halo_output
        config_tensors_in_dram act_block_h_override override_sharding_config shard_layout core_grid
        output_layout enable_act_double_buffer enable_weights_double_buffer full_inner_dim
        enable_kernel_stride_folding enable_activation_reuse force_split_reader act_block_w_div
        reshard_if_not_optimal transpose_shards""",
    ),
    "Conv3dConfig": (
        "",
        f"{GRID} weights_dtype C_in_block C_out_block T_out_block H_out_block W_out_block",
    ),
    "Conv2dSliceConfig": ("slice_type num_slices", ""),
    "SDPAProgramConfig": (f"{GRID} q_chunk_size k_chunk_size", "max_cores_per_head_batch"),
    "LayerNormShardedMultiCoreProgramConfig": (f"{GRID} subblock_w block_h block_w inplace", ""),
    "SoftmaxShardedMultiCoreProgramConfig": (f"{GRID} subblock_w block_h block_w", ""),
}
PINS = """height_sharded;width_sharded;block_sharded;block_sharded:4x3;height_sharded:7;l1
    ;width_sharded:5;mcast_2d;mcast_in0;mcast_in1 cores:9;reuse;reuse height_sharded;dram_sharded
    ;block_sharded mcast_2d in0_block_w:2;mcast_in1 height_sharded out_block_h:2;multi_core;auto
    ;by_width;by_block act_block_h:3;by_height cores:5;width_slices:9;height_slices:3;row_major
    ;k_chunk_size:64 q_chunk_size:96;sharded_matmuls;bfp8_b height_sharded;fp32 mcast_2d"""


def evaluate(node):
    """Return a printed value as the checker's data, and check the keywords of ttnn's classes."""
    if isinstance(node, ast.Constant | ast.Tuple):
        return ast.literal_eval(node)
    if isinstance(node, ast.List):
        return ast.unparse(node)
    name = ast.unparse(getattr(node, "func", node)).removeprefix("ttnn.")
    if isinstance(node, ast.Attribute) or name == "UnaryWithParam":
        return ast.unparse(node)
    given = [evaluate(each) for each in node.args]
    fields = {each.arg: evaluate(each.value) for each in node.keywords}
    match name, given:
        case "CoreCoord", [x, y]:
            return x, y
        case "CoreGrid", []:
            return Config(name, fields)
        case "num_cores_to_corerangeset", [count, (x, _), True]:
            return Cores((min(count, x), -(-count // x)), count)
        case "create_sharded_memory_config", [shape, cores, strategy, _]:
            assert fields == {"use_height_and_width_as_shard_shape": True}
            if isinstance(cores, Config):
                cores = Cores(tuple(cores.fields.values()), math.prod(cores.fields.values()))
            return f"{strategy.rpartition('.')[2].lower()}_sharded", ShardSpec(*cores, shape)
    needed, optional = (set(each.split()) for each in KEYWORDS[name])
    assert needed <= fields.keys() <= needed | optional
    return Config(name, fields)


def parse_arguments(text):
    call = ast.parse(f"call(\n{text}\n)", mode="eval").body
    return {each.arg: evaluate(each.value) for each in call.keywords}


def build_matmuls(pick):
    batch = pick([(), (), (1,), (3,), (2, 8), (8, 12)])
    net = Net(
        *batch, pick([1, 32, 100, 256, 384, 2048]), pick([32, 72, 512, 4096]), dtype=pick(DTYPES)
    )
    x = net.x
    for _ in range(2):
        n = pick([10, 64, 384, 1000, 6144, 50257])
        if batch and pick([True, False]):
            other = net.op("relu", net.weight(*batch, x.shape[-1], n))
            x = net.op("matmul", x, other, shape=(*x.shape[:-1], n))
        else:
            x = net.matmul(x, n)
        x = pick([lambda x: x, lambda x: net.op("gelu", x), lambda x: net.op("relu", x)])(x)
    return net


def build_convs(pick):
    side = pick([7, 14, 56, 224])
    net = Net(pick([1, 2, 8]), pick([3, 32, 80, 512]), side, pick([side, 40]), dtype=pick(DTYPES))
    x = net.conv(net.x, pick([16, 64, 200, 1024]), pick([1, 3, 7]), pick([1, 2]))
    if pick([True, False]):
        shape = (*x.shape[:2], *(-(-size // 2) for size in x.shape[2:]))
        x = net.op(
            pick(["max_pool", "avg_pool"]), x, shape=shape, kernel_sizes=(3, 3), strides=(2, 2)
        )
    if x.shape[1] % 32 == 0 and pick([True, False]):
        x = net.op("group_norm", x, groups=32)
    net.op("relu", net.conv(x, pick([24, 256]), pick([1, 3])))
    return net


def build_norms(pick):
    net = Net(pick([1, 8]), pick([1, 32, 197, 384]), pick([64, 200, 768, 4096]), dtype=pick(DTYPES))
    x = net.op(pick(["layer_norm", "rms_norm", "softmax"]), net.matmul(net.x, net.x.shape[-1]))
    net.matmul(x, 128)
    return net


def build_attention(pick):
    batch, heads, size, keys = (
        pick([1, 2, 8, 32]),
        pick([4, 12]),
        pick([40, 64, 128]),
        pick([96, 384, 1000]),
    )
    net = Net(batch, heads, pick([1, keys]), size, dtype=pick(DTYPES))
    kv_heads, is_causal = pick([heads, 2, 1]), net.x.shape[2] > 1 and pick([True, False])
    operands = [("query", net.op("relu", net.x))]
    operands += [
        (role, net.op("relu", net.weight(batch, kv_heads, keys, size))) for role in ("key", "value")
    ]
    if not is_causal and pick([True, False]):
        operands.append(("attn_mask", net.op("relu", net.weight(batch, 1, net.x.shape[2], keys))))
    name, out = "scaled_dot_product_attention", replace(net.x, name="attention")
    net.ops.append(make_op("attention", name, name, operands, [out], {"is_causal": is_causal}))
    net.op("relu", out)
    return net


DTYPES = ["bf16", "bf16", "bf16", "fp32"]


@pytest.fixture
def sequences(monkeypatch):
    """Every sequence that is selected, be it a default, a candidate or a pin's."""
    seen, select = [], kernel_selection.select

    def record(*arguments):
        seen.append(select(*arguments))
        return seen[-1]

    monkeypatch.setattr(kernel_selection, "select", record)
    return seen


def list_faults(sequence):
    """Return the rules that a sequence's calls break, as planned or as printed."""
    calls = describe_calls(sequence)
    if not calls:
        return []
    printed, last = parse_arguments(format_arguments(sequence) or ""), calls[-1]
    memory = printed.pop("memory_config", None)
    assert printed == last.arguments
    if isinstance(memory, tuple):
        assert memory == (last.output.memory_layout, last.output.shard_spec)
    rules = [each.message for call in calls for each in check_call(call)]
    fields = last.config("program_config").fields
    # TT-NN makes the output's shards from the program config, whatever it is asked for.
    if "per_core_M" in fields and (spec := last.output.shard_spec):
        assert spec.shape == (32 * fields["per_core_M"], 32 * fields["per_core_N"])
    if last.config("program_config").name == "MatmulMultiCoreReuseProgramConfig":
        blocks = last.output.physical_shape[0] // (32 * fields["per_core_M"])
        assert blocks <= math.prod(fields[GRID])
    return rules


def plan_at_random(build, seed):
    """Simulate and tile a random graph, with and without a random pin."""
    pick = random.Random(f"{build.__name__} {seed}").choice
    graph, hardware = build(pick).graph(), pick(["tt-n150", "tt-n300", "tt-p100a", "tt-p150"])
    overrides = {"rules.lowering": pick(["plain", "tt-mlir", "tuned"])}
    placesim.tile(graph, hardware, overrides=overrides)
    for _ in range(3):
        pins = {pick(graph.ops).name: pick(PINS.split(";")).strip()}
        try:
            placesim.simulate(graph, hardware, overrides=overrides, pins=pins)
        except placesim.PlacesimError:
            continue  # The pin is refused, so nothing is planned for it.


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("build", [build_matmuls, build_convs, build_norms, build_attention])
def test_every_sequence_is_legal_and_is_printed_as_checked(sequences, build, seed):
    plan_at_random(build, seed)
    assert any(each.program_config for each in sequences)
    assert [(each.asked, faults) for each in sequences if (faults := list_faults(each))] == []


def tile_matmul(a, b, hardware="tt-p150", activation=None, **options):
    """Return the printed arguments of the best plan for one matmul."""
    net = Net(*a)
    out = net.op("matmul", net.x, net.weight(*b), shape=(*a[:-1], b[-1]), name="mm")
    if activation:
        net.op(activation, out)
    result = placesim.tile(net.graph(), hardware, **options)
    assert result.fits
    return parse_arguments(result.ops[0].chosen.config)


def test_a_batched_matmul_deals_its_rows_out_evenly():
    """256 matrices of one row of tiles on 110 cores: three for each would leave one over."""
    arguments = tile_matmul((256, 32, 64), (256, 64, 32), pins={"mm": "reuse"})
    assert arguments["program_config"].fields["per_core_M"] in (4, 8, 16, 32, 64, 128, 256)


def test_a_sharded_output_is_written_in_whole_rows():
    pins = {"mm": "block_sharded mcast_2d in0_block_w:32"}
    fields = tile_matmul((6144, 1024), (1024, 4096), pins=pins)["program_config"].fields
    assert fields["out_block_w"] == fields["per_core_N"] or fields["out_block_h"] == 1


def test_a_matmul_is_printed_with_all_that_its_time_assumes():
    options = {"pins": {"mm": "mcast_2d HiFi3 bfp8_b"}, "activation": "silu"}
    arguments = tile_matmul((1024, 1024), (1024, 1024), **options)
    activation = arguments["program_config"].fields["fused_activation"]
    assert activation == "ttnn.UnaryWithParam(ttnn.UnaryOpType.SILU)"
    assert arguments["dtype"] == "ttnn.bfloat8_b"
    assert arguments["compute_kernel_config"].fields == {
        "math_fidelity": "ttnn.MathFidelity.HiFi3",
        "math_approx_mode": False,
        "fp32_dest_acc_en": False,
        "packer_l1_acc": True,
    }


def test_a_long_prefill_has_only_legal_sequences(sequences):
    graph = placesim.load("zoo:llama-3.1-8b-prefill", dims={"seq": 2048, "layers": 1})
    assert placesim.tile(graph, "tt-n150").fits
    assert [faults for each in sequences if (faults := list_faults(each))] == []


def test_a_files_words_are_not_printed_as_code():
    net = Net(64, 64, layout=layout())
    weight = replace(net.weight(64, 64), layout=layout())
    sizes = {"in0_block_w": 2, "per_core_m": 2, "per_core_n": 2, "out_block_h": "exit()"}
    net.op("matmul", net.x, weight, layout=layout(), program="mcast_2d", op_type="a(),b", **sizes)
    [op] = placesim.tile(net.graph(), "tt-n150").ops
    fields = parse_arguments(op.default.config)["program_config"].fields
    assert (fields["out_block_h"], fields["fused_activation"]) == (2, None)
