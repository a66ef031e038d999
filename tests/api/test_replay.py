"""A saved plan replays to the figure that was printed, with no flag repeated."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import cann
import placesim
from helpers import EXAMPLE, ROOT, conv_chain, source
from placesim import PlacesimError, Scenario
from placesim.frontends import plan
from tests.cost.test_anchoring import measured
from tt import nets

PRECISIONS = {
    "weights": st.sampled_from(["int8", "int4", "fp32"]),
    "activations": st.sampled_from(["int8", "fp16", "fp32"]),
}
FIGURES = {
    "ane": {"devices.ane.bandwidth_gb_per_s": st.just(20), "runtime.switch_ms": st.just(0.01)},
    "cpu": {"devices.cpu.matrix_tflops": st.just(0.5)},
    "tt-n150": {"rules.dispatch": st.just("untraced"), "fidelity": st.just("LoFi")},
    "ascend": {"rules.mode": st.just("eager"), "rules.clock_ghz": st.just(0.9)},
    "tt-p150-x4": {"card.rules.clock_ghz": st.just(0.7)},
}
GRAPH = placesim.load(EXAMPLE)


def reopened(graph):
    return plan.read(source(plan.write(graph)))


def figures(result):
    return pytest.approx(result.latency_ms, rel=1e-9), result.fits, result.complete


@pytest.mark.parametrize("hw", FIGURES)
def test_save_and_replay_agree_under_any_flags(hw):
    pins = ["softmax=rewritten", "softmax=0.7ms", "cumsum=rewritten", "cumsum=rewritten 30us"]

    @settings(max_examples=12)
    @given(
        nets() | st.just(GRAPH),
        st.fixed_dictionaries({}, optional=PRECISIONS | FIGURES[hw]),
        st.lists(st.sampled_from(pins), max_size=2),
    )
    def check(graph, overrides, texts):
        types = {op.type for op in graph.ops}
        pins = {key: text for key, text in (each.split("=") for each in texts) if key in types}
        options = {"overrides": overrides, "pins": pins}
        assume(
            hw != "ascend" or overrides.get("activations") != "int8" or "weights" not in overrides
        )
        printed = [placesim.place(graph, hw, time_limit=0.05, **options)]
        printed += [placesim.tile(graph, hw, **options)]
        for each in printed:
            replayed = placesim.simulate(reopened(each.plan))
            assert (replayed.latency_ms, replayed.fits, replayed.complete) == figures(each)

    check()


def test_a_quantised_llama_replays_as_it_was_placed(cli, tmp_path):
    path, model = tmp_path / "plan.json", ("zoo:llama-decode", "--hw", "apple-m1")
    flags = ("--set", "weights=int4", "--time-limit", "0.1", "-o", path, "--json")
    placed = json.loads(cli("place", *model, *flags)[1])
    for hw in (("--hw", "apple-m1"), ()):
        replayed = json.loads(cli("simulate", path, *hw, "--no-advice", "--json")[1])
        assert replayed["latency_ms"] == placed["latency_ms"]
        assert "The plan was saved with --set weights=int4." in replayed["notes"]
    schema = json.loads((ROOT / "schemas/plan-v2.json").read_text())
    Draft202012Validator(schema).validate(json.loads(path.read_text()))


def test_kernel_configs_are_inside_the_plan(write):
    graph, config = cann.one_op("gelu", "fp16"), write(cann.unary("Gelu", "float32"), "gelu.json")
    tiling = placesim.tile(graph, "ascend", kernels=config)
    config.unlink()
    replayed = placesim.simulate(reopened(tiling.plan), "ascend")
    assert replayed.latency_ms == tiling.latency_ms != placesim.simulate(graph, "ascend").latency_ms


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(GRAPH, "tt-n150", total_ms=7),
        Scenario(GRAPH, "ane", total_ms=7).set(batch=2),
        Scenario(GRAPH, "ane", policy="gpu", compute_units="all"),
        Scenario(GRAPH, "ane", compute_units="cpu-only"),
        Scenario(measured(conv_chain(2, (1, 8, 64, 64)), "apple-m4"), "ane", dims={"batch": 4}),
    ],
)
def test_timings_policies_and_compute_units_replay(scenario):
    tiling = scenario.tile()
    assert placesim.simulate(reopened(tiling.plan)).latency_ms == pytest.approx(tiling.latency_ms)


@pytest.fixture(scope="module")
def tuned():
    overrides = {"weights": "int8", "rules.mode": "eager", "rules.clock_ghz": 0.9}
    return reopened(
        placesim.tile(GRAPH, "ascend", overrides=overrides, pins={"cumsum": "1ms"}).plan
    )


@pytest.mark.parametrize(
    ("hw", "kept", "dropped"),
    [
        ("ascend-910b4", {"weights": "int8", "rules.mode": "eager"}, "rules.clock_ghz=0.9"),
        ("cpu", {"weights": "int8"}, "rules.mode=eager"),
    ],
)
def test_another_chip_says_what_it_kept_and_dropped(tuned, hw, kept, dropped):
    for scenario in (Scenario(tuned, hw), Scenario(tuned).set(hw=hw)):
        assert (scenario.overrides, scenario.pins) == (kept, {})
        [warning] = (each for each in scenario.simulate().warnings if "was saved" in each)
        said_kept, said_dropped = warning.split("Dropped")
        assert all(f"{key}={value}" in said_kept for key, value in kept.items())
        assert dropped in said_dropped
        assert "cumsum=1ms" in said_dropped.replace(".0ms", "ms")


def test_the_users_own_flags_outrank_the_plans(tuned):
    own = Scenario(tuned, overrides={"weights": "int4"}).set({"rules.mode": None})
    assert own.overrides == {"weights": "int4", "rules.clock_ghz": 0.9}
    assert own.set(hw="ascend-910b4").overrides == {"weights": "int4"}


def test_a_plan_for_a_users_profile_asks_for_that_file(write):
    mine = write('format_version = 1\nextends = "tt-n150"\nrules.clock_ghz = 0.5\n', "mine.toml")
    tiling = placesim.tile(GRAPH, mine, overrides={"rules.grid": "4x4"})
    assert placesim.simulate(reopened(tiling.plan), mine).latency_ms == tiling.latency_ms
    with pytest.raises(PlacesimError, match=r"saved for mine\.toml\. Give that file as --hw"):
        placesim.simulate(tiling.plan)
