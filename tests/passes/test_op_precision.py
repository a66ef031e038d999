"""A precision for some ops, and for the cache of keys and values."""

import pytest

import placesim
from placesim.errors import PlacesimError
from placesim.passes.caches import find_kv_caches

DIMS = {"layers": 1, "width": 256, "heads": 4, "kv_heads": 2, "ffn": 1024, "vocab": 512}
# The bytes of a tile, from tt-metal's tt_backend_api_types.hpp.
TILE_BYTES = {"bf16": 2048, "bfp8_b": 1088, "bfp4_b": 576}


def llama(phase="decode", **dims):
    return placesim.load(f"zoo:llama-3.2-1b-{phase}", dims=DIMS | dims)


def peak_bytes(graph, hw, **settings):
    return placesim.simulate(graph, hw, overrides=settings).run.peak_bytes


def list_matmuls(graph, settings):
    run = placesim.simulate(graph, "tt-n150", overrides=settings).run.unrolled
    pairs = zip(run.program.nodes, run.program.sequences, strict=True)
    return {node.group.head.owner: each.matmul for node, each in pairs if each.matmul}


def test_some_weights_and_fidelities_differ_from_the_rest():
    settings = {"weights": "bfp8_b", "weights:*mlp*": "bfp4_b", "fidelity": "HiFi4"}
    matmuls = list_matmuls(llama(), settings | {"fidelity:*down_proj": "lofi"})
    assert {"mlp" in name for name in matmuls} == {True, False}
    for name, matmul in matmuls.items():
        assert matmul.b.dtype == ("bfp4_b" if "mlp" in name else "bfp8_b")
        assert matmul.fidelity == ("LoFi" if name.endswith("down_proj") else "HiFi4")


def test_a_pattern_can_name_one_of_many_equal_layers():
    setting = {"weights:*layers.6.mlp.down_proj": "bfp4_b"}
    matmuls = list_matmuls(llama(layers=12), setting)
    narrow = [name for name, each in matmuls.items() if each.b.dtype == "bfp4_b"]
    assert narrow == ["model.layers.6.mlp.down_proj"]
    narrowed = peak_bytes(llama(layers=12), "tt-n150", **setting)
    tiles = 22 * 12  # Its 8 x 32 tiles fill up 22 pages in each of 12 banks.
    saved = tiles * (TILE_BYTES["bf16"] - TILE_BYTES["bfp4_b"])
    assert peak_bytes(llama(layers=12), "tt-n150") - narrowed == saved


def test_the_results_of_some_ops_take_another_type():
    matmuls = list_matmuls(llama(), {"activations:*down_proj": "bfp8_b"})
    narrow = [name for name, each in matmuls.items() if each.out.dtype == "bfp8_b"]
    assert narrow == ["model.layers.0.mlp.down_proj"]


def test_a_narrower_cache_saves_its_own_bytes():
    graph = llama(batch=6, context=8192)
    tiles = 2 * 6 * 2 * (8192 // 32) * (64 // 32)
    saved = peak_bytes(graph, "tt-n150") - peak_bytes(graph, "tt-n150", kv_cache="bfp8_b")
    assert saved == tiles * (TILE_BYTES["bf16"] - TILE_BYTES["bfp8_b"])


def test_a_prefill_caches_the_keys_and_values_that_it_returns():
    graph = llama("prefill")
    assert {each.name for each in graph.outputs} - find_kv_caches(graph) == {"lm_head"}


def test_a_model_without_a_cache_gets_a_warning():
    graph = placesim.load("zoo:bert-base", dims={"layers": 1})
    result = placesim.simulate(graph, "tt-n150", overrides={"kv_cache": "bfp8_b"})
    assert any("kv_cache changes nothing" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("weights:*nothing*", "int8", "no op has such a name"),
        ("weights:*attend", "int8", "none of the ops that it matches has weights"),
        ("weights:*mlp*", "int3", "int3"),
        ("kv_cache:*mlp*", "int8", "unknown key"),
        ("activations:*mlp*", "int8", "can only be floats"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(key, value, cause):
    with pytest.raises(PlacesimError, match=cause):
        placesim.simulate(llama(), "cpu", overrides={key: value})


def test_a_saved_plan_replays_its_precisions(tmp_path):
    settings = {"weights:*mlp*": "bfp4_b", "kv_cache": "bfp8_b"}
    tiling = placesim.tile(llama(), "tt-n150", overrides=settings)
    placesim.save(tiling.plan, tmp_path / "plan.json")
    plan = placesim.load(tmp_path / "plan.json")
    assert placesim.simulate(plan).latency_ms == pytest.approx(tiling.latency_ms)
    assert "weights:*mlp*=bfp4_b" in " ".join(placesim.simulate(plan, "tt-p150").notes)
