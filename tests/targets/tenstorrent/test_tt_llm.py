"""tt-transformers. The expected calls and sizes are from its source, or worked out by hand."""

import pytest

import placesim
from llms import CONFIGS, DESIGNS, LLAMA, LLAMA_8B, save_config
from placesim import PlacesimError
from placesim.api.llm.deployment import Deployment, Workload
from placesim.api.llm.sizing import read_model
from placesim.config.llm import Chips
from placesim.ir.decoder import Split

BFP4, BFP8 = 576 / 1024, 1088 / 1024
ONE_LAYER = LLAMA_8B | {"num_hidden_layers": 1}
ATTENTION, MLP_MATRIX, TABLE = 4096 * (6144 + 4096), 4096 * 14336, 4096 * 128256


@pytest.fixture
def deploy(tmp_path):
    def deploy(config=ONE_LAYER, hw="tt-n150", tp=1, **settings):
        decoder = read_model(save_config(tmp_path, config)).decoder
        return Deployment(decoder, Chips.of(hw, settings), Split(tp))

    return deploy


def list_calls(phase):
    """Return the sequence of each op of a phase's one layer and its head, by the op's last name."""
    steps = phase.samples[0].run.program.steps
    return {node.group.head.name.removeprefix("model.layers.0."): each for node, each in steps}


def decode(deployment, batch=1, prompt=128):
    return list_calls(deployment.time_decode(Workload(batch, prompt, 1)))


def prefill(deployment, prompt):
    return list_calls(deployment.time_prefill(Workload(1, prompt, 1)))


def count_weight_bytes(deployment):
    return deployment.account_memory(Workload(1, 128, 1)).weights_bytes


def test_a_decode_step_has_the_vendors_matmuls(deploy):
    found = {
        name: (each.program, each.matmul.b.dtype, each.matmul.fidelity, each.matmul.a.grid[1])
        for name, each in decode(deploy()).items()
        if each.matmul
    }
    assert found == {
        "self_attn.qkv_proj": ("dram_sharded", "bfp8_b", "HiFi2", 32),
        "self_attn.o_proj": ("dram_sharded", "bfp8_b", "HiFi2", 32),
        "mlp.gate_proj": ("dram_sharded", "bfp4_b", "LoFi", 64),
        "mlp.up_proj": ("dram_sharded", "bfp4_b", "LoFi", 64),
        "mlp.down_proj": ("dram_sharded", "bfp8_b", "HiFi2", 64),
        "lm_head": ("dram_sharded", "bfp8_b", "HiFi2", 64),
    }


@pytest.mark.parametrize(("hw", "parts"), [("tt-n150", 3), ("tt-p150", 8)])
def test_the_head_runs_in_parts(deploy, hw, parts):
    launches = decode(deploy(hw=hw))["lm_head"].launches
    assert [each.kernel for each in launches].count("matmul") == parts


def test_one_user_takes_the_matmuls_as_long_as_32(deploy):
    deployment = deploy()
    one, full = (deployment.time_decode(Workload(n, 128, 1)).parts_ms for n in (1, 32))
    assert one["MLP"] == pytest.approx(full["MLP"])
    assert full["attention"] > one["attention"]
    assert deployment.time_decode(Workload(64, 128, 1)).time_ms == pytest.approx(
        2 * sum(full.values())
    )


def test_a_long_prefill_has_minimal_matmuls_on_the_vendors_cores(deploy):
    calls = prefill(deploy(hw="tt-p150"), 1024)
    programs = {name: each.program_config for name, each in calls.items() if each.matmul}
    minimal = {name for name, each in programs.items() if each.is_minimal}
    assert minimal == {"self_attn.qkv_proj", "mlp.down_proj"}
    assert programs["mlp.up_proj"].grid == (8, 8)


@pytest.mark.parametrize(
    ("prompt", "passes"),
    [(5, [(128, 1)]), (129, [(1024, 1)]), (1025, [(2048, 1)]), (9000, [(4096, 3)])],
)
def test_prompts_are_padded_and_chunked_for_one_user_at_a_time(deploy, prompt, passes):
    planned = deploy().stack.plan_prefill(2, prompt, prompt + 1)
    assert [(each.step.seq, each.times / 2) for each in planned] == passes
    assert {each.step.batch for each in planned} == {1}


def test_chunks_attend_to_as_many_keys_as_a_whole_prompt(deploy):
    def count_flops(tokens):
        calls = prefill(deploy(**{"llm.prefill_tokens": tokens}), 16384)
        return calls["self_attn:attend"].main.counters.flops * 16384 / tokens

    by_hand = 2 * 2 * 32 * 128 * 16384**2 / 2
    assert [count_flops(4096), count_flops(16384)] == pytest.approx([by_hand] * 2)


def test_a_trace_spares_a_small_model_the_hosts_launches(deploy):
    def time_host_ms(tokens):
        settings = {"llm.traced_tokens": tokens, "llm.host_ms": 1, "llm.million_logits_ms": 0}
        return deploy(LLAMA, **settings).time_prefill(Workload(1, 128, 1)).parts_ms["host"]

    assert time_host_ms(128) == 1 < time_host_ms(0)


@pytest.mark.parametrize(
    ("hw", "tp", "gathers", "scatters", "topology", "links"),
    [
        ("tt-n300", 2, 2, 2, "line", 1),
        ("tt-n300", 4, 2, 2, "line", 1),
        ("tt-n300", 8, 3, 1, "ring", 1),
        ("tt-p150", 4, 2, 2, "ring", 2),
    ],
)
def test_a_layers_collectives(deploy, hw, tp, gathers, scatters, topology, links):
    calls = decode(deploy(hw=hw, tp=tp))
    own = [
        each.signature
        for name, each in calls.items()
        if each.signature.kind == "collective" and not name.startswith(("model.", "lm_head"))
    ]
    expected = ["all_gather"] * gathers + ["reduce_scatter"] * scatters
    assert sorted(each.operator for each in own) == expected
    assert {(s.setting("topology"), s.setting("num_links")) for s in own} == {(topology, links)}
    assert calls["model.layers.0:add_mlp"].outputs[0].shape == (1, 32, 4096 // tp)


def test_a_galaxy_cuts_both_sides_of_a_matrix(deploy):
    weight = decode(deploy(hw="tt-n300", tp=32))["mlp.up_proj"].matmul.b
    assert weight.shape == (14336 // 8, 4096 // 4)


@pytest.mark.parametrize(
    ("config", "hw", "tp", "message"),
    [
        (LLAMA, "tt-n300", 4, "copies no KV head, and the model has 2. tp can be 1 or 2"),
        (ONE_LAYER | {"num_key_value_heads": 32}, "tt-n300", 16, "tp can be 1, 2, 4, 8 or 32"),
        (LLAMA, "tt-p100a", 2, "a p100a has no Ethernet"),
    ],
)
def test_splits_that_the_stack_refuses(deploy, config, hw, tp, message):
    with pytest.raises(PlacesimError, match=message):
        deploy(config, hw, tp)


@pytest.mark.parametrize(
    ("extra", "settings", "attention", "gate_up", "down", "named"),
    [
        ({}, {}, BFP8, BFP4, BFP8, "bfp4/bfp8, KV bfp8"),
        ({}, {"llm.mode": "accuracy"}, BFP8, BFP8, BFP8, "bfp8, KV bfp8"),
        ({"model_type": "qwen2"}, {"llm.mode": "accuracy"}, 2, BFP8, BFP8, "bfp8/bf16, KV bf16"),
        ({}, {"weights": "bf16", "kv_cache": "int4"}, 2, 2, 2, "bf16, KV bfp4"),
        ({}, {"weights:*mlp*": "int8"}, BFP8, BFP8, BFP8, "bfp4/bfp8, KV bfp8, edited"),
        (
            {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
            *({}, BFP4, BFP4, BFP4, "bfp4, KV bfp8"),
        ),
    ],
)
def test_the_weights_of_each_precision(deploy, extra, settings, attention, gate_up, down, named):
    deployment = deploy(ONE_LAYER | extra, **settings)
    layer_bytes = ATTENTION * attention + MLP_MATRIX * (2 * gate_up + down)
    by_hand = layer_bytes + TABLE * (2 + BFP8)
    assert count_weight_bytes(deployment) == pytest.approx(by_hand, abs=2e6)
    assert deployment.precision == named


def test_the_fidelity_follows_the_weights_unless_it_is_set(deploy):
    def find_fidelity(**settings):
        return decode(deploy(LLAMA, **settings))["mlp.up_proj"].matmul.fidelity

    assert find_fidelity(**{"weights:*up_proj": "bf16"}) == "HiFi4"
    assert find_fidelity(fidelity="HiFi2") == "HiFi2"


def test_the_cache_keeps_whole_blocks_and_all_of_a_sliding_layer(deploy):
    config = ONE_LAYER | {"model_type": "mistral", "sliding_window": 256}
    memory = deploy(config, "tt-n300", 2).account_memory(Workload(3, 1000, 1))
    assert memory.kv_cache_bytes == 3 * 1024 * 2 * 4 * 128 * BFP8


def test_the_whole_graph_agrees_and_fits_at_the_largest_batch(tmp_path):
    path = save_config(tmp_path, LLAMA_8B)
    sized = placesim.llm(path, "tt-n300", tp=2, batch=4, prompt=1000, output=2)

    def run(batch):
        dims = {"tp": 2, "batch": batch, "context": 1001}
        graph = placesim.load(path, model="decode", dims=dims)
        return placesim.simulate(graph, "tt-n300", overrides={"llm.serve": True})

    kernels_ms = sum(each.token_ms for each in sized.by_part if each.name != "host")
    assert run(4).latency_ms == pytest.approx(kernels_ms, rel=0.02)
    assert run(sized.max_batch).fits
    assert not run(round(1.1 * sized.max_batch)).fits


@pytest.mark.parametrize("design", [*DESIGNS[1:], "mixtral"])
def test_other_architectures_run_with_a_note(tmp_path, design):
    sized = placesim.llm(save_config(tmp_path, CONFIGS[design]), "tt-p150", tp=2, prompt=100)
    assert (sized.fits, sized.complete, sized.warnings) == (True, True, ())
    assert any("not known to run" in each or "only on eight" in each for each in sized.notes)


def test_a_pipeline_of_experts_is_noted_and_has_a_wider_interval(tmp_path):
    path = save_config(tmp_path, CONFIGS["qwen3_moe"])
    sized = placesim.llm(path, "t3k", tp=1, pp=2, ep=4, batch=8, prompt=100)
    dense = placesim.llm(save_config(tmp_path, LLAMA), "tt-n300", prompt=100)
    assert sized.fits
    assert any("no pipeline stages" in each for each in sized.notes)
    assert any("one of an n300's two chips" in each for each in dense.notes)
    spread, usual = (r.token_interval_ms[1] / r.token_interval_ms[0] for r in (sized, dense))
    assert spread > usual
