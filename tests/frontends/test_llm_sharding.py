"""One rank's share of a language model under tensor, pipeline and expert parallelism."""

import random
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from llms import CONFIGS, LLAMA, save_config
from placesim.frontends.llm.experts import estimate_load
from placesim.frontends.llm.sharding import list_stages
from placesim.ir.decoder import Experts, Mlp, Split


@pytest.fixture
def rank(tmp_path):
    def rank(config, **dims):
        return placesim.load(save_config(tmp_path, config), model="decode", dims=dims)

    return rank


def list_shapes(graph):
    return {each.name.removeprefix("model.layers.0."): each.shape for each in graph.parameters}


def count_collectives(graph):
    return Counter(
        (op.operator, op.attrs["group_size"]) for op in graph.ops if op.kind == "collective"
    )


def test_tensor_parallelism_cuts_as_megatron_does_and_copies_too_few_kv_heads(rank):
    graph = rank(LLAMA, tp=4)
    shapes = list_shapes(graph)
    assert shapes["self_attn.q_proj.weight"] == (64, 256)
    assert shapes["self_attn.k_proj.weight"] == (32, 256)
    assert shapes["self_attn.o_proj.weight"] == (256, 64)
    assert shapes["mlp.down_proj.weight"] == (256, 128)
    assert shapes["lm_head.weight"] == (256, 256)
    # Two sums for each layer and one for the embedding, and then the logits are joined.
    assert count_collectives(graph) == {("all_reduce", 4): 5, ("all_gather", 4): 1}
    assert graph.outputs[0].shape == (1, 1, 1024)


def test_experts_are_cut_or_dealt_out(rank):
    name = "mlp.experts.gate_up_proj.weight"
    assert list_shapes(rank(CONFIGS["mixtral"], tp=2))[name] == (4, 256, 512)
    assert list_shapes(rank(CONFIGS["mixtral"], tp=2, ep=2))[name] == (2, 256, 1024)
    apart = rank(CONFIGS["mixtral"], tp=1, ep=4)
    assert list_shapes(apart)[name] == (1, 256, 1024)
    assert count_collectives(apart) == {("all_to_all", 4): 4}


def test_a_latent_cache_is_whole_on_every_rank(rank):
    caches = [
        each.shape for each in rank(CONFIGS["deepseek_v3"], tp=8).inputs if "cache" in each.name
    ]
    assert caches == [(1, 1, 1024, 96)] * 2


def test_the_stages_of_a_pipeline_hold_the_model_between_them(rank):
    config = LLAMA | {"num_hidden_layers": 5}
    stages = [rank(config, pp=3, stage=at) for at in (1, 2, 3)]
    assert [each for stage in stages for each in stage.parameters] == list(rank(config).parameters)
    assert [count_collectives(each).total() for each in stages] == [1, 1, 0]


@given(st.integers(1, 200), st.integers(1, 200))
def test_stages_share_out_the_layers_in_order_and_evenly(layers, pp):
    stages = list_stages(layers, min(pp, layers))
    assert [at for stage in stages for at in stage] == list(range(layers))
    assert max(map(len, stages)) - 1 <= len(stages[-1]) == min(map(len, stages))


@pytest.mark.parametrize(
    ("name", "dims", "message"),
    [
        ("llama", {"tp": 3}, "3 chips cannot share 8 heads evenly. tp can be 1, 2, 4 or 8$"),
        ("llama", {"ep": 2}, "ep=2 is not possible, as the model has no experts. ep can be 1$"),
        ("llama", {"pp": 3}, "the model has 2 layers. pp can be 1 or 2$"),
        ("mixtral", {"tp": 8, "ep": 8}, "cannot share 4 experts evenly. ep can be 1, 2 or 4$"),
        ("gemma4_text", {"pp": 2}, "later layers read the caches of earlier ones"),
        ("llama", {"tp": 5000}, "tp=5000: it must be from 1 to 1,024"),
        ("llama", {"pp": 2, "stage": 3}, "stage=3: with pp=2 it can be 1 to 2"),
    ],
)
def test_an_impossible_split_says_why_and_names_the_possible_ones(rank, name, dims, message):
    with pytest.raises(placesim.PlacesimError, match=message):
        rank(CONFIGS[name], **dims)


@settings(max_examples=20)
@given(st.sampled_from([1, 4, 16, 64]), st.sampled_from([1, 4, 16]))
def test_the_busiest_ranks_load_is_that_of_random_routing(tokens, ep):
    spec, draw = (
        Experts(count=64, chosen=4, expert=Mlp(width=8, activation="silu")),
        random.Random(0),
    )
    busiest = []
    for _ in range(40):
        picks = [each for _ in range(tokens) for each in draw.sample(range(64), 4)]
        busiest.append(max(([e for e in picks if e % ep == at] for at in range(ep)), key=len))
    load = estimate_load(spec, tokens, Split(tp=ep, ep=ep))
    assert load.rows == pytest.approx(fmean(map(len, busiest)), rel=0.2, abs=1.2)
    assert load.active == pytest.approx(fmean(len(set(each)) for each in busiest), rel=0.2, abs=1.2)
