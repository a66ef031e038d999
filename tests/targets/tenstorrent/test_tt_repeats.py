"""The allocator's replay of a program whose repeated blocks are folded."""

import pytest

import placesim
from placesim.config.request import Request
from placesim.pipeline import Pipeline
from placesim.report.messages import word
from tt import Net

LAYERS = 20
# A matrix of 384 x 384 has 144 tiles of 2,048 B, which fill the 12 banks evenly.
SIDE, MATRIX_BYTES = 384, 144 * 2048
RESERVED_BYTES = 12 * 1_920_032


def make_stack(returns_every_layer):
    net = Net(SIDE, SIDE)
    x, returned = net.x, []
    for _ in range(LAYERS):
        x = net.op("softmax", net.matmul(x, SIDE))
        returned.append(x)
    return net.graph(*returned[0 if returns_every_layer else -1 :])


def run_both(graph, **overrides):
    """Return the run that may be folded, having checked it against the unrolled one."""
    request = Request(graph, "tt-n150", overrides=overrides)
    runs = [Pipeline().run(request, may_fold=each) for each in (True, False)]
    folded, unrolled = (
        (
            run.latency_ms,
            [(use.peak_bytes, use.fits) for use in run.memory],
            [word(each) for each in run.diagnostics],
        )
        for run in runs
    )
    assert folded == unrolled
    return runs[0]


@pytest.mark.parametrize(("returns_every_layer", "results"), [(False, 2), (True, LAYERS + 1)])
def test_weights_and_outputs_count_once_for_each_layer(returns_every_layer, results):
    run = run_both(make_stack(returns_every_layer))
    assert (bool(run.graph.repeats), run.fits) == (True, True)
    assert run.peak_bytes == (1 + LAYERS + results) * MATRIX_BYTES


@pytest.mark.parametrize(
    ("spare_matrices", "fits", "is_folded"), [(-1, False, True), (0, True, False), (50, True, True)]
)
def test_only_a_nearly_full_dram_is_unrolled_to_see_its_holes(spare_matrices, fits, is_folded):
    capacity_bytes = RESERVED_BYTES + (2 * LAYERS + 2 + spare_matrices) * MATRIX_BYTES
    run = run_both(make_stack(True), **{"memories.dram.capacity_bytes": capacity_bytes})
    assert (run.fits, bool(run.graph.repeats)) == (fits, is_folded)


def test_repeated_convs_stay_folded_with_their_shards_in_l1():
    net = Net(1, 64, 28, 28)
    x = net.x
    for _ in range(LAYERS):
        x = net.op("relu", net.conv(x, 64))
    run_both(net.graph())
    assert run_both(net.graph(), **{"rules.lowering": "plain"}).graph.repeats


@pytest.mark.parametrize("model", ["bert", "llama-prefill", "llama-decode"])
def test_the_zoos_transformers_stay_folded(model):
    assert run_both(placesim.load(f"zoo:{model}")).graph.repeats
