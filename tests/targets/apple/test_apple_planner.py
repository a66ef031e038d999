from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import placesim
from helpers import conv_chain, model, t


def devices(graph, **options):
    return [op.device for op in placesim.simulate(graph, "ane", policy="vendor", **options).ops]


def analytics(estimates):
    """Return a chain of ops with Core ML's estimates, given as pairs of cpu_ms and ane_ms."""
    statements = []
    for at, (cpu_ms, ane_ms) in enumerate(estimates):
        costs = {"bnns": cpu_ms} | ({} if ane_ms is None else {"ane": ane_ms})
        names = ", ".join(f'"{name}"' for name in costs)
        pairs = ", ".join(f'{{"{name}", {ms}}}' for name, ms in costs.items())
        statements.append(
            f"{t(8)} y{at + 1} = relu(x = y{at})[BackendSupport = list<string, 2>([{names}]), "
            f'EstimatedRuntime = dict<string, fp64>({{{pairs}}}), SelectedBackend = string("bnns")]'
        )
    launch = "[Launch_ane_ms = fp64(0x1p-3)]"
    return model(f"{t(8)} y0", *statements, outputs=f"y{len(estimates)}", attrs=launch)


def test_published_outcomes_for_small_conv_stacks():
    # The ANE study: one 64-channel 32x32 layer stays on the CPU, and four go to the ANE.
    assert devices(conv_chain(1, (1, 64, 32, 32))) == ["cpu"]
    assert devices(conv_chain(4, (1, 64, 32, 32))) == ["ane"] * 4


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ([(0.24, 0)], "cpu"),
        ([(0.26, 0)], "ane"),
        ([(0, None), (0.37, 0), (0, None)], "cpu cpu cpu"),
        ([(0, None), (0.38, 0), (0, None)], "cpu ane cpu"),
        ([(1, 0), (0.01, 0.01)], "ane ane"),
    ],
)
def test_a_segment_must_pay_for_its_tolls(estimates, expected):
    assert devices(analytics(estimates)) == expected.split()


@pytest.mark.parametrize(
    ("units", "device"),
    [("all", "ane"), ("cpu-and-ne", "ane"), ("cpu-and-gpu", "gpu"), ("cpu-only", "cpu")],
)
def test_compute_units(units, device):
    assert devices(conv_chain(2, (1, 256, 64, 64)), compute_units=units) == [device] * 2


def test_a_saving_says_whether_core_ml_or_placesim_estimated_it():
    [recorded] = placesim.simulate(analytics([(0.2, 0.1)]), "ane").ops
    [modelled] = placesim.simulate(conv_chain(1, (1, 64, 32, 32)), "ane").ops
    assert "by Core ML's estimate the ANE would save 0.100 ms" in recorded.reason
    assert "by a model of Core ML's estimate the ANE would save" in modelled.reason


def test_a_choice_that_the_model_cannot_explain_is_owned_up_to():
    [op] = placesim.simulate(analytics([(1.0, 0.25)]), "ane").ops
    assert "would not: it finds the ANE 0.500 ms cheaper" in op.reason


TIMES = st.integers(0, 60).map(lambda n: n / 100)


@given(st.lists(st.tuples(TIMES, st.none() | TIMES), min_size=1, max_size=7))
def test_no_placement_is_cheaper_than_the_planners(estimates):
    def cost(path):
        tolls = sum(a != b for a, b in pairwise(path)) + (path[-1] == "ane")
        tolls += sum(a != b == "ane" for a, b in pairwise(["", *path]))
        own = (both[device == "ane"] for both, device in zip(estimates, path, strict=True))
        return 0.125 * tolls + sum(own)

    paths = product(*(["cpu"] if ane is None else ["cpu", "ane"] for _, ane in estimates))
    assert cost(devices(analytics(estimates))) == pytest.approx(min(map(cost, paths)))
