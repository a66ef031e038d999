"""vllm-ascend's kernels, precisions, memory and host, on small configs."""

import json
from collections import Counter

import pytest

import placesim
from placesim.errors import PlacesimError

MIB = 2**20
DENSE = {
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
    "tie_word_embeddings": False,
}
MOE = DENSE | {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4}
MOE |= {"moe_intermediate_size": 256}
LATENT = DENSE | {"model_type": "deepseek_v32", "num_key_value_heads": 8, "n_routed_experts": 8}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "first_k_dense_replace": 1}
LATENT |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 256}
LATENT |= {"max_position_embeddings": 4096}
HYBRID = DENSE | {"model_type": "qwen3_5", "num_hidden_layers": 4}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "mamba_ssm_dtype": "float32"}
# The values in a layer's matrices: queries, keys with values, the output, and the MLP's three.
LAYER = 1024 * (1024 + 512 + 1024 + 3 * 2048)
ENDS_BYTES = 2 * 2 * 4096 * 1024


@pytest.fixture
def size(write):
    def size(config, hw="ascend-910b2", settings=None, **options):
        path = write(json.dumps(config), "config.json")
        return placesim.llm(path, hw, overrides=settings, **options)

    return size


@pytest.fixture
def serve(write):
    def serve(config, hw="ascend-910b2", settings=None, phase="decode", **dims):
        graph = placesim.load(write(json.dumps(config), "config.json"), model=phase, dims=dims)
        return placesim.simulate(graph, hw, overrides={"llm.serve": True, **(settings or {})})

    return serve


def kernels(result, layer=1):
    ops = (op for op in result.ops if op.name.startswith(f"model.layers.{layer}."))
    return [op.type for op in ops if op.type not in ("identity", "reshape")]


@pytest.mark.parametrize("settings", [{}, {"rules.mode": "graph"}])
def test_the_kernels_of_a_captured_layer(serve, settings):
    assert kernels(serve(DENSE, settings=settings, batch=4)) == [
        *("AddRmsNormBias", "MatMulV2", "SplitQkvRmsNormRope", "ScatterPaKvCache"),
        *("FusedInferAttentionScore", "MatMulV2", "AddRmsNormBias", "MatMulV2", "SwiGlu"),
        "MatMulV2",
    ]


def test_eager_mode_keeps_the_layers_and_loses_the_compilers_fusions(serve):
    w8a8 = {"activations": "int8"}
    eager = Counter(kernels(serve(DENSE, settings=w8a8 | {"rules.mode": "eager"}, batch=4)))
    graph = Counter(kernels(serve(DENSE, settings=w8a8, batch=4)))
    assert (eager["QuantBatchMatmulV3"], eager["Slice"], eager["AddRmsNormQuant"]) == (4, 3, 0)
    assert (graph["QuantBatchMatmulV3"], graph["Slice"], graph["AddRmsNormQuant"]) == (4, 0, 2)


def test_the_host_bounds_an_eager_step_and_no_captured_one(size):
    slow = {"llm.launch_ms": 1.0, "llm.host_ms": 0, "llm.host_user_ms": 0}
    # One token needs no slices, so a layer has 12 kernels. The embedding has 1, and the head 6.
    assert size(DENSE, settings=slow | {"rules.mode": "eager"}).token_ms == pytest.approx(43)
    assert size(DENSE, settings=slow).token_ms < 1


def test_a_sample_adds_up_to_the_whole_graph_though_it_would_fit_in_l2(size, serve):
    deep = DENSE | {"num_hidden_layers": 24}
    bare = {"llm.host_ms": 0, "llm.host_user_ms": 0}
    sized = size(deep, settings=bare, prompt=1023, output=2)
    assert sized.token_ms == pytest.approx(serve(deep, context=1024).latency_ms, rel=0.02)


@pytest.mark.parametrize(
    ("hw", "batch", "ep", "wanted"),
    [
        ("ascend-a3", 8, 8, "MoeDistributeDispatchV2"),
        ("ascend-a3", 512, 8, "AllToAll"),
        ("ascend-910b2", 8, 8, "MoeInitRoutingV3"),
        ("ascend-910b2", 8, 16, "MoeDistributeDispatchV2"),
        ("ascend-310p3", 8, 16, "MoeInitRoutingV3"),
    ],
)
def test_how_tokens_reach_their_experts(serve, hw, batch, ep, wanted):
    found = set(kernels(serve(MOE, hw, batch=batch, tp=2, ep=ep)))
    assert found & {"MoeDistributeDispatchV2", "AllToAll", "MoeInitRoutingV3"} == {wanted}


def test_experts_go_to_all_ranks_or_none(size):
    with pytest.raises(PlacesimError, match="all chips of a stage or none"):
        size(MOE, tp=8, ep=2)


@pytest.mark.parametrize(
    ("hw", "form", "settings", "precision", "bits"),
    [
        ("ascend-910b2", None, {"weights": "int8"}, "W8A16", 8),
        ("ascend-910b2", None, {"weights": "int4", "activations": "int8"}, "W4A8", 4.125),
        ("ascend-910b2", {"quant_method": "fp8"}, {}, "W8A8", 8),
        ("ascend-910b2", {"quant_method": "fp8"}, {"weights": "bf16"}, "bf16", 16),
        ("ascend-910b2", {"quant_method": "awq", "bits": 4, "group_size": 32}, {}, "W4A16", 4.5),
        ("ascend-310p3", {"quant_method": "awq", "bits": 4}, {}, "W8A8", 8),
        ("ascend-310p3", None, {}, "fp16", 16),
        ("ascend-910a", {"quant_method": "fp8"}, {}, "W8A8", 8),
    ],
)
def test_precisions(size, hw, form, settings, precision, bits):
    result = size(DENSE | ({"quantization_config": form} if form else {}), hw, settings)
    expected_bytes = 3 * LAYER * bits / 8 + ENDS_BYTES
    assert (result.precision, result.fits) == (precision, True)
    assert result.memory.weights_bytes == pytest.approx(expected_bytes, rel=0.005)
    is_converted = bool(form) and not settings
    assert any("quantised again" in note for note in result.notes) == is_converted


def test_a_pattern_quantises_only_its_matrices(size):
    plain, some = size(DENSE), size(DENSE, settings={"weights:*mlp*": "int4"})
    saved_bytes = plain.memory.weights_bytes - some.memory.weights_bytes
    assert saved_bytes == 3 * 3 * 1024 * 2048 * (16 - 4.125) / 8
    assert any("no W4A16 method for linear layers" in each for each in some.warnings)


def test_the_cache_has_whole_pages_and_copies_of_heads(size):
    memory = size(DENSE, prompt=100, output=30, batch=2, tp=4).memory
    assert memory.kv_cache_bytes == 2 * 3 * 256 * 2 * 128 * 2
    usable_bytes = 65_452_113_920
    kept_bytes = 64 * 2**30 - usable_bytes + usable_bytes / 10 + 400 * MIB + 512 * MIB
    assert memory.reserved_bytes == pytest.approx(kept_bytes, abs=1)


def test_the_310p_gives_its_cache_half_of_the_room_and_has_no_mla(size):
    half, whole = (
        size(DENSE, "ascend-310p3", {"llm.cache_share_310p": share}).max_batch for share in (0.5, 1)
    )
    assert half == pytest.approx(whole / 2, abs=1)
    assert [each.error for each in size(LATENT, "ascend-310p3").failures] == ["unsupported model"]


def test_sparse_attention_grows_only_in_its_indexer(serve):
    def time_ms(kernel, context):
        ops = serve(LATENT, batch=64, context=context).ops
        return sum(op.duration_ms for op in ops if op.type == kernel)

    assert time_ms("LightningIndexer", 4096) > 1.2 * time_ms("LightningIndexer", 512)
    assert time_ms("SparseFlashAttention", 4096) < 1.05 * time_ms("SparseFlashAttention", 512)


def test_states_are_padded_to_pages(size):
    # A state is 1 MiB, and a token's keys are 1 KiB. So a page has 1,024 tokens, and is 2 MiB.
    result = size(HYBRID, prompt=100, output=10)
    memory = result.memory
    room_bytes = memory.free_bytes + memory.kv_cache_bytes
    assert result.max_batch == pytest.approx(room_bytes / (4 * 2 * MIB), rel=0.02)


def test_a_chip_without_vllm_ascend_attends_to_its_whole_cache(size):
    early, late = (size(DENSE, "ascend-310b1", prompt=n, output=2048 - n) for n in (8, 2000))
    assert (early.stack, early.precision) == ("a graph compiled by ATC", "fp16")
    assert early.token_ms == late.token_ms
