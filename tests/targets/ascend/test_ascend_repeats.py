"""A folded graph on Ascend against the same graph unrolled."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from cann import unary
from placesim.config.request import Request
from placesim.pipeline import Pipeline
from placesim.report.messages import word
from tt import Net

KIB = 1024


def run_both(graph, hw="ascend", **options):
    request = Request(graph, hw, **options)
    folded, unrolled = Pipeline().run(request), Pipeline().run(request, may_fold=False)
    assert folded.latency_ms == pytest.approx(unrolled.latency_ms, rel=1e-9)
    assert folded.interval_ms == pytest.approx(unrolled.interval_ms, rel=1e-9)
    assert [use.peak_bytes for use in folded.memory] == [use.peak_bytes for use in unrolled.memory]
    assert folded.fits == unrolled.fits
    assert list(map(word, folded.diagnostics)) == list(map(word, unrolled.diagnostics))
    return folded


@pytest.fixture(scope="module", params=["llama-3.2-1b-prefill", "llama-3.2-1b-decode", "bert-base"])
def transformer(request):
    return placesim.load(f"zoo:{request.param}")


@pytest.mark.parametrize("hw", ["ascend", "ascend-910a"])
@pytest.mark.parametrize(
    "overrides", [{}, {"activations": "int8"}, {"rules.weight_format": "FRACTAL_NZ"}], ids=str
)
def test_the_zoos_transformers_stay_folded(transformer, hw, overrides):
    assert run_both(transformer, hw, overrides=overrides).graph.repeats


@pytest.mark.parametrize("fused_layers", [False, True])
def test_an_eager_llama_stays_folded(fused_layers):
    graph = placesim.load("zoo:llama-3.2-1b-decode")
    overrides = {"rules.mode": "eager", "rules.fused_layers": fused_layers}
    assert run_both(graph, overrides=overrides).graph.repeats


def test_kernel_configs_are_counted_in_every_layer(write):
    path = write(unary("Gelu", "float32"))
    run = run_both(placesim.load("zoo:bert-base"), kernels=path)
    assert run.graph.repeats
    assert any("cover 12 of" in word(each) for each in run.diagnostics)


def test_a_tensor_that_skips_a_repeat_has_left_the_cache():
    # A layer moves 64 KiB, so five of them fit into the cache and forty do not.
    net = Net(64, 256, dtype="fp16")
    x = skipped = net.op("abs", net.x)
    for _ in range(40):
        x = net.op("softmax", x)
    net.op("add", x, skipped)
    run = run_both(net.graph(), overrides={"rules.l2_bytes": 1024 * KIB})
    assert run.graph.repeats
    assert run.program.kernels[-1].counters.hbm_read_bytes == 32 * KIB


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(
            ["matmul", "relu", "softmax", "view", "mask", "viewed mask", "skip", "host"]
        ),
        min_size=1,
        max_size=5,
    ),
    st.integers(9, 30),
    st.sampled_from(["ascend", "ascend-910a"]),
    st.sampled_from(["graph", "eager"]),
    st.sampled_from([64 * KIB, 512 * KIB, 2048 * KIB, 2**28]),
)
def test_folded_equals_unrolled(layer, count, hw, mode, l2_bytes):
    net = Net(64, 256, dtype="fp16")
    x = mask = net.matmul(net.x, 256)
    for _ in range(count):
        start = x
        for kind in layer:
            if kind == "matmul":
                x = net.matmul(x, 256)
            elif kind == "viewed mask":
                x = net.op("add", x, net.op("reshape", mask))
            elif kind in ("mask", "skip"):
                x = net.op("add", x, mask if kind == "mask" else start)
            else:
                x = net.op({"view": "reshape", "host": "classify"}.get(kind, kind), x)
    net.op("mul", x, net.x)
    run_both(net.graph(), hw, overrides={"rules.mode": mode, "rules.l2_bytes": l2_bytes})
