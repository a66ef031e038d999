"""A folded run gives the unrolled one's answers, where the planner or a chain looks far ahead."""

import pytest

import placesim
from helpers import conv_chain
from placesim.config.request import Request
from placesim.frontends.net import Net
from placesim.ir import Tensor
from placesim.pipeline import Pipeline
from placesim.report.messages import word_all


def stack(shape, layers, layer, last=lambda net, x: x):
    net = Net()
    x = net.input(Tensor("x", shape, "fp16"))
    for at in range(layers):
        x = layer(net, f"layer{at}", x)
    return net.graph("stack", [last(net, x)])


def run_both_ways(graph, hw="ane", **settings):
    request = Request(graph, hw, **settings)
    folded, unrolled = (Pipeline().run(request, may_fold=each) for each in (True, False))
    assert folded.latency_ms == unrolled.latency_ms
    assert [use.peak_bytes for use in folded.memory] == [use.peak_bytes for use in unrolled.memory]
    assert word_all(folded.diagnostics, "note") == word_all(unrolled.diagnostics, "note")
    return folded


@pytest.mark.parametrize(
    ("name", "dims"),
    [("bert-base", {}), ("llama-3.2-1b-decode", {}), ("llama-3.2-1b-prefill", {"seq": 128})],
)
@pytest.mark.parametrize("hw", ["apple-m1", "apple-m4", "cpu"])
def test_transformers_stay_folded(name, dims, hw):
    assert run_both_ways(placesim.load(f"zoo:{name}", dims=dims), hw).graph.repeats


@pytest.mark.parametrize(("layers", "device"), [(10, "cpu"), (60, "ane")])
def test_the_planner_adds_up_the_saving_of_every_instance(layers, device):
    # A layer's 2.4 million MACs save 0.006 ms on the ANE, whose tolls come to 0.25 ms.
    run = run_both_ways(conv_chain(layers, (1, 16, 32, 32)))
    assert run.graph.repeats
    assert {choice.device for choice in run.placement.choices.values()} == {device}


@pytest.mark.parametrize(("layers", "share"), [(10, 1), (32, 0.5)])
def test_the_weights_of_every_instance_share_what_is_prefetched(layers, share):
    # A layer has half a MiB of weights, and 8 MiB, the size of the M4's system cache, arrive ahead.
    graph = stack((1, 512, 32, 32), layers, lambda net, name, x: net.conv(name, x, 512, 1))
    run = run_both_ways(graph, policy="ane")
    assert run.graph.repeats
    for work in (kernel.counters for kernel in run.program.kernels):
        assert work.prefetched_bytes == pytest.approx(share * work.weight_bytes, rel=0.01)


def test_notes_count_every_instance():
    def layer(net, name, x):
        return net.op(f"{name}:softmax", "softmax", {"x": net.conv(name, x, 64, 1)}, axis=-1)

    graph = stack((1, 64, 64, 1024), 30, layer)
    run = run_both_ways(graph, "apple-m1", policy="ane", overrides={"weights": "int8"})
    notes = " ".join(word_all(run.diagnostics, "note"))
    assert run.graph.repeats
    assert "8.00 MiB in 30 places" in notes
    assert "the full size of 30 weights" in notes


def test_a_chain_that_overtakes_every_instance_is_unrolled():
    net = Net()
    x, sides = net.input(Tensor("x", (1, 8, 8, 32), "fp16")), []
    for at in range(20):
        x = net.op(f"main{at}", "abs", {"x": x})
        side = net.input(Tensor(f"in{at}", (1, 8, 8, 64), "fp16"))
        sides.append(net.op(f"side{at}", "exp", {"x": side}))
    run = run_both_ways(net.graph("overtaking", [x, *sides]), policy="ane")
    assert [kernel.name for kernel in run.program.kernels[:20]] == [f"main{n}" for n in range(20)]
