"""The layouts and configs of tt-mlir's optimiser. Expected values follow from its source."""

from difflib import SequenceMatcher

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim.config.request import Request
from placesim.pipeline import Pipeline
from placesim.targets.tenstorrent.rule_books import list_shardings
from tt import Net, nets

PLAIN = {"rules.lowering": "plain"}


def lay_out(net, **options):
    """Return each op's sequence by name, having checked that the whole fits."""
    result = net.simulate(**options)
    assert result.fits
    return {node.group.head.name: sequence for node, sequence in result.run.program.steps}


def where(sequence):
    return sequence.outputs[0][3:]


def test_only_the_eight_largest_grids_are_on_offer():
    # 98 rows of tiles in shards of 2, 3, 4, 5, 6, 7 and 8, and 8 x 2 cores as a block.
    grids = [each.grid for each in list_shardings((98, 2), (8, 8))]
    assert grids == [(49, 1), (33, 1), (25, 1), (20, 1), (17, 1), (8, 2), (7, 2), (14, 1)]


@pytest.mark.parametrize(
    ("m", "k", "n", "program"),
    [
        (32, 2048, 2048, ("mcast_in0", (1, 64), 1, 1, 8)),
        (32, 2048, 8192, ("mcast_in0", (1, 64), 1, 4, 2)),  # Over 128 tiles wide.
        (32, 192, 2048, ("mcast_in0", (1, 64), 1, 1, 2)),  # Neither 8 nor 4 divides 6.
        (1024, 768, 768, ("mcast_2d", (8, 8), 4, 3, 2)),
        (8192, 96, 32, ("mcast_in1", (64, 1), 4, 1, 3)),
    ],
)
def test_a_matmul_gets_the_compilers_program(m, k, n, program):
    net = Net(m, k)
    net.op("exp", net.matmul(net.x, n, name="mm"))
    p = lay_out(net)["mm"].program_config
    assert (p.kind, p.grid, p.per_m, p.per_n, p.block_k) == program


def test_a_matmul_whose_share_does_not_fit_writes_to_dram():
    net = Net(8192, 1024)  # Each core would hold 32 x 32 tiles, which are 2 MiB.
    net.op("exp", net.matmul(net.x, 8192, name="mm"))
    assert where(lay_out(net)["mm"]) == ("dram", "interleaved", (1, 1))


def test_each_kind_of_op_follows_its_rule_book():
    net = Net(2, 512, 512)
    x = net.op("exp", net.op("add", net.x, net.x, name="add"), name="exp")
    x = net.op("transpose", x, perm=(0, 2, 1), name="permute")
    net.op("exp", net.op("matmul", x, net.x, name="batched"), name="last")
    found = {name: where(each) for name, each in lay_out(net).items()}
    assert found["add"] == found["exp"] == ("l1", "block_sharded", (8, 8))
    assert found["permute"][:2] == ("l1", "interleaved")
    assert found["batched"][0] == found["last"][0] == "dram"


def test_the_tensor_that_is_needed_last_is_spilled():
    # Each tensor is 160 tiles, or 320 KiB, a core. Three fit beside the cushion, and four do not.
    net = Net(2560, 4096)
    far, near = (net.op("add", net.x, net.x, name=name) for name in ("far", "near"))
    x = net.op("exp", net.op("mul", near, net.x, name="inner"), name="outer")
    net.op("add", net.op("add", x, near), far)
    memories = {name: where(each)[0] for name, each in lay_out(net).items()}
    assert [memories[name] for name in ("far", "near", "inner", "outer")] == ["dram", *["l1"] * 3]


def test_a_pin_wins_and_a_fidelity_alone_leaves_the_layout_open():
    net = Net(1024, 768)
    net.op("exp", net.matmul(net.matmul(net.x, 768, name="first"), 768, name="second"))
    found = lay_out(net, pins={"first": "dram", "second": "LoFi"})
    assert (where(found["first"])[0], where(found["second"])[1]) == ("dram", "block_sharded")
    assert found["second"].config.fidelity == "LoFi"


def test_another_rate_lowers_nothing_again():
    pipeline, request = Pipeline(), Request(placesim.load("zoo:resnet18"), "tt-n150")
    slow, usual = (pipeline.run(each) for each in (request.set({"rules.clock_ghz": 0.5}), request))
    assert (slow.program is usual.program, slow.latency_ms > usual.latency_ms) == (True, True)


@st.composite
def crowded_nets(draw):
    """Wide tensors, any of which may be read again later."""
    rows = draw(st.sampled_from([32, 200, 2048, 6000]))
    net = Net(*draw(st.sampled_from([(), (3,)])), rows, 1024)
    made = [net.x]
    for kind in draw(st.lists(st.integers(0, 4), min_size=2, max_size=8)):
        x, y = draw(st.sampled_from(made[-2:])), draw(st.sampled_from(made))
        if kind == 0:
            made.append(net.matmul(net.matmul(x, draw(st.sampled_from([96, 4096]))), 1024))
        else:
            made.append(
                net.op(("add", "mul", "softmax", "layer_norm")[kind - 1], *[x, y][: 1 + (kind < 3)])
            )
    return net.graph()


@settings(max_examples=40)
@given(nets() | crowded_nets(), st.sampled_from(["tt-n300", "tt-p150"]))
def test_what_runs_from_dram_also_runs_as_the_compiler_lays_it_out(graph, hw):
    result = placesim.simulate(graph, hw)
    assert not result.failures or not placesim.simulate(graph, hw, overrides=PLAIN).fits
    assert not [each for each in result.warnings if "Ignored" in each]


def list_results(path):
    """Return the operator, the tiles and the layout of each result that both kinds of file have."""
    steps = placesim.simulate(placesim.load(path), "tt-n150").run.unrolled.program.steps
    return [
        ((node.signature.kind, sequence.outputs[0].tiles), where(sequence))
        for node, sequence in steps
        if node.signature.kind in ("conv", "matmul", "pool", "elementwise")
    ]


# Only VoVNet is from the greedy optimiser. The others are from the one that it replaced.
@pytest.mark.parametrize("compiled", ["vovnet", "resnet50_bs8", "clip_vision_opt2"])
def test_the_layouts_agree_with_the_compilers_own(data, compiled):
    source = compiled.removesuffix("_opt2")
    ours = list_results(data / f"data/tenstorrent/ttir/{source}.mlir.gz")
    real = list_results(data / f"data/tenstorrent/ttnn/{compiled}.mlir.gz")
    matcher = SequenceMatcher(None, *([key for key, _ in each] for each in (ours, real)), False)
    blocks = matcher.get_matching_blocks()
    pairs = [(ours[a + n][1], real[b + n][1]) for a, b, size in blocks for n in range(size)]
    memory, sharding, grid = (sum(a[:n] == b[:n] for a, b in pairs) / len(pairs) for n in (1, 2, 3))
    print(f"{source}: of {len(pairs)} ops, {memory=:.0%} {sharding=:.0%} {grid=:.0%}")
    assert len(pairs) > 0.7 * len(ours)
    assert (memory > 0.85, sharding > 0.55) == (True, True)
