"""Stable Diffusion's UNets and Apple's DistilBERT, against diffusers 0.44 and coremltools 9.0."""

from collections import Counter

import pytest

import placesim
from placesim import PlacesimError
from placesim.frontends import zoo
from placesim.frontends.net import Net
from placesim.frontends.zoo import unet
from placesim.frontends.zoo.ane_attention import ATTENTIONS
from placesim.ir import Tensor


def convert(graph):
    """Return the ops that Core ML is given, without views."""
    return [op for op in placesim.simulate(graph, "ane").run.graph.ops if op.kind != "view"]


def small_unet(form):
    config = unet.Config("small", 256, (64, 128), (2, 4), (1, 0), 48, resnets=1)
    return unet.denoiser("small", config, ATTENTIONS.get(form), batch=2, size=256)


# What diffusers' own modules have, and what torch.utils.flop_counter counts in them at batch 2.
@pytest.mark.parametrize(
    ("name", "parameters", "flops"),
    [
        ("sd-1.4-unet", 859_520_964, 1_606_546_882_560),
        ("sd-1.4-unet-diffusers", 859_520_964, 1_606_546_882_560),
        ("sd-2.1-unet-original", 865_910_724, 1_608_514_928_640),
        ("sd-xl-unet-diffusers", 2_567_463_684, 13_522_472_796_160),
    ],
)
def test_unets_have_diffusers_counts(name, parameters, flops):
    graph = zoo.build(name, {})
    assert sum(each.elements for each in graph.parameters) == parameters
    assert 2 * sum(op.macs for op in graph.ops) == flops


def test_every_form_has_the_same_weights_and_work():
    graphs = [small_unet(form) for form in (*ATTENTIONS, "diffusers")]
    assert len({sum(op.macs for op in graph.ops) for graph in graphs}) == 1
    assert len({tuple((p.name, p.elements) for p in graph.parameters) for graph in graphs}) == 1


def test_the_graph_is_what_coremltools_makes_of_apples_unet():
    # These are the ops of Apple's own module at this size, but for views and its result's cast.
    exported = {"conv": 83, "silu": 19, "gelu": 4, "split": 4, "layer_norm": 12, "add": 53}
    exported |= {"sin": 1, "cos": 1, "upsample_nearest_neighbor": 1, "reduce_mean": 42}
    exported |= dict.fromkeys(("sub", "square", "sqrt", "real_div", "batch_norm"), 21)
    exported |= {"einsum": 64, "softmax": 32, "mul": 37, "transpose": 8}
    exported |= {"slice_by_index": 86, "concat": 26}
    ops = convert(small_unet("split-einsum-v2"))
    assert Counter(op.operator for op in ops) == exported
    scores = next(op for op in ops if op.operator == "einsum")
    assert [each.shape for each in scores.inputs] == [(2, 1024, 1, 32), (2, 32, 1, 512)]
    assert {op.attrs["axis"] for op in ops if op.operator == "softmax"} == {1}


@pytest.mark.parametrize(
    ("equation", "made"),
    [
        ("bchq,bkhc->bkhq", "einsum"),
        ("bhqk,bhck->bhcq", "matmul"),
        ("bqhc,bkhc->bhqk", "transpose transpose matmul"),
        ("bhqk,bkhc->bqhc", "transpose matmul transpose"),
        ("bqhc,bkhc->bqk", "transpose matmul"),
    ],
)
def test_an_einsum_becomes_what_coremltools_makes_of_it(equation, made):
    sizes, net = {"b": 2, "h": 3, "q": 40, "k": 50, "c": 16}, Net()
    *shapes, out = (tuple(map(sizes.get, term)) for term in equation.replace("->", ",").split(","))
    operands = [("values", net.input(Tensor(f"x{n}", s, "fp16"))) for n, s in enumerate(shapes)]
    graph = net.graph("one", [net.emit("y", "einsum", operands, out, {"equation": equation})])
    ops = convert(graph)
    assert " ".join(op.operator for op in ops) == made
    assert sum(op.macs for op in ops) == 2 * 3 * 40 * 50 * 16
    if " " not in made:
        assert [each.shape for each in ops[0].inputs] == shapes[::-1]


def test_coremltools_drops_a_division_by_one():
    net = Net()
    x = net.arithmetic("idle", "real_div", net.input(Tensor("x", (1, 8, 8, 8), "fp16")), 1.0)
    x = net.arithmetic("needed", "sub", x, 1.0)
    assert [op.name for op in convert(net.graph("two", [x]))] == ["needed"]


def test_distilbert_has_the_classifiers_weights_and_work():
    graph = zoo.build("ane-distilbert", {})
    # transformers' DistilBertForSequenceClassification has this many parameters.
    assert sum(each.elements for each in graph.parameters) == 66_955_010
    layer = 128 * (4 * 768 * 768 + 2 * 768 * 3072 + 2 * 128 * 768)
    assert sum(op.macs for op in graph.ops) == 6 * layer + 768 * 768 + 768 * 2


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (500, "multiple of 64 pixels"),
        (2**40, "up to 2,048"),
        (320, "chunks of 512.*the 1,600 of.*ends in split-einsum"),
    ],
)
def test_impossible_sizes(size, message):
    with pytest.raises(PlacesimError, match=message):
        zoo.build("sd-2.1-unet", {"size": size})
