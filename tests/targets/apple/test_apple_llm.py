"""A language model as a Core ML package: what runs where, its sizes, and its limits."""

import json

import pytest

import placesim
from placesim.errors import PlacesimError

PHONE = "iPhone 17 Pro"
GPU = {"llm.device": "gpu"}
SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 32768,
    "max_position_embeddings": 131072,
}
# The queries and the result, the keys and the values, and the MLP.
MATRICES = 2 * 1024 * 1024 + 2 * 256 * 1024 + 3 * 4096 * 1024
CHANNELS = 2 * 1024 + 2 * 256 + 2 * 4096 + 1024
TABLE = 32768 * 1024
NORM_BYTES = 7 * 1024 * 2
TOKEN_BYTES = 3 * 2 * 2 * 128 * 2
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
# Each of its layers has 436 MB in fp16.
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
WIDE |= {"num_key_value_heads": 8, "num_hidden_layers": 5}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(SMALL | changes))
        return path

    return write


def size(path, hw="apple-m4", settings=None, prompt=256, output=64, **more):
    return placesim.llm(path, hw, prompt=prompt, output=output, overrides=settings, **more)


def serve(path, hw="apple-m4", settings=None, **dims):
    graph = placesim.load(path, model="decode", dims=dims)
    return placesim.simulate(graph, hw, overrides={**(settings or {}), "llm.serve": True})


def sum_kernels_ms(sized):
    return sum(part.token_ms for part in sized.by_part if part.name != "host")


def test_the_usual_package_is_anemlls(config):
    sized = size(config())
    layers = 3 * (MATRICES // 2 + CHANNELS // 8 * 16 * 2)
    head = TABLE * 6 // 8 + 32768 // 8 * 64 * 2
    assert sized.precision == "palette4_group8 on the ANE"
    assert sized.memory.weights_bytes == layers + head + 2 * TABLE + NORM_BYTES
    assert sized.memory.kv_cache_bytes == 512 * TOKEN_BYTES


def test_a_users_weights_are_those_of_the_layers(config):
    two_bits, usual = size(config(), settings={"weights": "palette2_group8"}), size(config())
    saved_bytes = 3 * (MATRICES // 4 + CHANNELS // 8 * 12 * 2)
    assert usual.memory.weights_bytes - two_bits.memory.weights_bytes == saved_bytes


def test_a_checkpoints_unquantised_modules_stay(config):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    sized = size(config(quantization_config=awq))
    layers = 3 * (MATRICES // 2 + CHANNELS // 8 * 16 * 2)
    assert sized.memory.weights_bytes == layers + 4 * TABLE + NORM_BYTES
    assert any("AWQ" in note and "palette4" in note for note in sized.notes)


def test_a_step_takes_as_long_as_the_compiled_length_makes_it(config):
    short, full, longer = (size(config(), prompt=n, output=2) for n in (1, 510, 511))
    fixed = size(config(), settings={"llm.cache_length": 1024}, prompt=1, output=2)
    assert short.token_ms == full.token_ms < longer.token_ms == fixed.token_ms


def test_a_prompt_goes_in_padded_batches_of_64(config):
    one, padded, two, three = (size(config(), prompt=n).ttft_ms for n in (1, 64, 65, 129))
    assert one == padded < two
    assert three - two == pytest.approx(two - one)


def test_users_take_turns(config):
    one, three = size(config()), size(config(), batch=3)
    assert three.token_ms == pytest.approx(3 * one.token_ms)
    assert three.memory.kv_cache_bytes == 3 * one.memory.kv_cache_bytes


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 128256, "intermediate_size": 18944},
        {"head_dim": 80},
        {"model_type": "qwen3_5", "num_hidden_layers": 4}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 4},
    ],
)
def test_only_the_embedding_leaves_even_the_oldest_ane(config, changes):
    whole = serve(config(**changes), "apple-m1", context=512)
    assert whole.fits
    assert [op.name for op in whole.ops if op.device != "ane"] == ["model.embed_tokens"]


@pytest.mark.parametrize("settings", [{}, GPU])
def test_the_whole_graph_agrees_with_its_sample(config, settings):
    path = config(num_hidden_layers=21, vocab_size=151936)
    sized, whole = size(path, settings=settings), serve(path, settings=settings, context=320)
    assert sum_kernels_ms(sized) == pytest.approx(whole.latency_ms, rel=0.01)


def test_chunks_follow_the_platforms_limit_on_a_file(config):
    path, settings = config(**WIDE), {"weights": "fp16"}
    phone, mac = size(path, PHONE, settings), size(path, "apple-m4", settings)
    assert ("3 chunks" in phone.notes[0], "2 chunks" in mac.notes[0]) == (True, True)
    assert (phone.fits, serve(path, PHONE, settings).fits) == (True, True)
    settings["rules.split_into_chunks"] = False
    assert (size(path, PHONE, settings).fits, serve(path, PHONE, settings).fits) == (False, False)


def test_ios_counts_the_caches_against_the_app(config):
    path = config()
    most = size(path, PHONE).max_batch
    assert 0.95 < (most * 512 * TOKEN_BYTES + 2 * TABLE) / (3 * 2**30) < 1
    assert serve(path, PHONE, context=320, batch=most).fits
    assert [each.memory for each in size(path, PHONE, batch=most + 1).failures] == ["app"]


def test_ios_counts_the_weights_only_on_the_gpu(config):
    path, settings = config(**WIDE | {"num_hidden_layers": 8}), {"weights": "fp16"}
    on_gpu = size(path, PHONE, settings | GPU, advise=True)
    assert (size(path, PHONE, settings).fits, on_gpu.fits) == (True, False)
    assert on_gpu.advice[0].flags == "--set rules.increased_memory_limit=true"


def test_a_mac_keeps_memory_for_itself(config):
    memory = size(config(), "apple-m1").memory
    assert (memory.reserved_bytes, memory.capacity_bytes) == (2 * 2**30, 8 * 2**30)


def test_a_cache_has_a_longest_length(config):
    path = config()
    assert [size(path, hw).max_context for hw in ("apple-m1", "apple-m4")] == [16384, 32768]
    assert size(path, settings=GPU).max_context == 131072
    assert size(path, settings={"llm.cache_length": 256}).fits is False


def test_a_window_keeps_a_ring_on_the_ane(config):
    sized = size(config(model_type="mistral", sliding_window=128), prompt=4000)
    assert sized.memory.kv_cache_bytes == (128 + 64) * TOKEN_BYTES


@pytest.mark.parametrize(
    ("changes", "settings", "stack"),
    [(EXPERTS, {}, "Core AI"), ({}, {"weights": "int4"}, "Core ML")],
)
def test_what_the_ane_cannot_run_goes_to_the_gpu(config, changes, settings, stack):
    sized = size(config(**changes), settings=settings)
    assert (sized.stack, sized.precision) == (stack, "int4 on the GPU")
    with pytest.raises(PlacesimError, match="the ANE does not run"):
        size(config(**changes), settings=settings | {"llm.device": "ane"})


def test_every_expert_has_its_own_scales(config):
    sized = size(config(**EXPERTS), settings={"weights": "int4"})
    values = 3 * (MATRICES + 3 * 3 * 4096 * 1024 + 4 * 1024) + 2 * TABLE
    assert sized.memory.weights_bytes == values // 2 + values // 32 * 2 + NORM_BYTES


def test_an_untimed_kind_of_package_has_a_wider_interval(config):
    usual, untimed = size(config()), size(config(), settings={"sparsity": 0.5})
    spans = [high / low for low, high in (usual.token_interval_ms, untimed.token_interval_ms)]
    assert spans[0] < spans[1]


def test_the_search_tries_both_devices(config):
    found = placesim.search_llm(config(), "apple-m4", prompt=256, output=64)
    assert {each.precision.rpartition(" ")[2] for each in found.options} == {"ANE", "GPU"}
