"""What must hold of any model on any profile."""

import contextlib
import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import placesim
from helpers import EXAMPLE, ROOT, damaged, renumbered
from placesim import PlacesimError
from placesim.hardware import load_profile
from tt import nets

TARGETS = ["ane", "cpu", "tt-n150", "ascend"]
RATE = re.compile(r"(devices|rules)\..*(flops|gb_per_s|clock_ghz|bytes_per_cycle.*)")
DELAY = re.compile(r"(runtime|rules)\.(cycles\..*|.*_ms(\..*)?)")
FOLLOWING = re.compile(r"devices\.(tensix|cube)\.matrix_tflops|devices\.vector\..*")
SLACK = 1 + 1e-9
EXAMPLE_GRAPH = placesim.load(EXAMPLE)


def speedups(hw):
    """Return each figure that sets a speed, with the power of a factor that speeds it up."""
    figures = load_profile(hw).figures
    powers = {key: bool(RATE.fullmatch(key)) - bool(DELAY.fullmatch(key)) for key in figures}
    return [
        (key, figures[key].value, power)
        for key, power in powers.items()
        if power and not FOLLOWING.fullmatch(key)
    ]


@pytest.mark.parametrize("hw", TARGETS)
def test_a_faster_chip_is_never_slower_on_the_same_placement(hw):
    @settings(max_examples=60)
    @given(
        nets() | st.just(EXAMPLE_GRAPH),
        st.lists(st.sampled_from(speedups(hw)), min_size=1, max_size=3),
        st.sampled_from([1.1, 2, 10]),
    )
    def check(graph, changes, factor):
        before = placesim.simulate(graph, hw)
        pins = {op.name: op.device for op in before.ops} if hw == "ane" else None
        overrides = {key: value * factor**power for key, value, power in changes}
        after = placesim.simulate(graph, hw, pins=pins, overrides=overrides)
        assume([op.device for op in after.ops] == [op.device for op in before.ops])
        assert after.latency_ms <= before.latency_ms * SLACK

    check()


@pytest.mark.parametrize("hw", TARGETS)
def test_no_latency_beats_a_lower_bound(hw):
    @settings(max_examples=20)
    @given(nets())
    def check(graph):
        result, best = placesim.simulate(graph, hw), placesim.place(graph, hw, time_limit=0.2)
        assert best.lower_bound_ms <= best.latency_ms * SLACK <= result.latency_ms * SLACK**2
        assert result.longest_chain_ms <= result.latency_ms * SLACK
        assert result.interval_ms[0] <= result.latency_ms <= result.interval_ms[1]

    check()


@pytest.mark.parametrize(
    "path",
    sorted(ROOT.glob("tests/released/*.toml")),
    ids=lambda path: path.name,
)
def test_a_changed_profile_simulates_or_is_refused(write, path):
    text = path.read_text()

    @settings(max_examples=30)
    @given(renumbered(text) | damaged(text))
    def check(changed):
        with contextlib.suppress(PlacesimError):
            result = placesim.simulate(EXAMPLE_GRAPH, write(changed, "mine.toml"))
            assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["latency_ms"] >= 0

    check()


@pytest.mark.parametrize(
    ("hw", "key", "value", "cause"),
    [
        ("ane", "devices.ane.matrix_tflops", float("nan"), "a finite number"),
        ("ane", "runtime.switch_ms", -1, "greater than or equal to 0"),
        ("cpu", "devices.cpu.bandwidth_gb_per_s", 1e300, "less than or equal to"),
        ("ascend", "rules.cube_cores", 10**9, "less than or equal to 4096"),
        ("tt-n150", "rules.grid", "99999x99999", "not a grid of cores"),
        ("tt-n150", "devices.tensix.on_chip", "", "there is no memory ''"),
    ],
)
def test_an_absurd_figure_is_named(hw, key, value, cause):
    with pytest.raises(PlacesimError, match=f"{key.rpartition('.')[0]}.*{cause}"):
        placesim.simulate(EXAMPLE_GRAPH, hw, overrides={key: value})
