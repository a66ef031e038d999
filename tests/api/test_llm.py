"""`llm` and its search: the arithmetic of a request, what fits, splits, advice and bad input."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from helpers import ROOT
from llms import CONFIGS, DESIGNS, LLAMA, LLAMA_8B, save_config
from placesim import plots

EIGHT_B, EXPERTS = (ROOT / "plans" / f"{n}.config.json" for n in ("llama-3.1-8b", "qwen3-30b-a3b"))
GIB = 2**30
# Llama-3.1-8B has this many parameters, and each token caches 32 x 2 x 8 x 128 values.
PARAMETERS, TABLE, CACHED = 8_030_261_248, 128256 * 4096, 65536


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    """A chip of 100 TFLOP/s, 1 TB/s and 20 GiB, whose kernels start at once."""
    path = tmp_path_factory.mktemp("chip") / "plain.toml"
    path.write_text(
        'format_version = 1\nextends = "roofline"\nruntime.kernel_ms.npu = 0\n'
        "devices.npu = { matrix_tflops = 100, bandwidth_gb_per_s = 1000 }\n"
        f"memories.dram.capacity_bytes = {20 * GIB}\n"
    )
    return path


def test_a_token_reads_the_weights_and_the_cache_once(chip):
    sizing = placesim.llm(EIGHT_B, chip, prompt=1900, output=200, batch=8)
    read_bytes = 2 * (PARAMETERS - TABLE) + 2 * CACHED * 2000 * 8
    assert sizing.token_ms == pytest.approx(read_bytes / 1e9, rel=0.02)
    assert sizing.tokens_per_s == pytest.approx(8 * sizing.tokens_per_s_per_user)
    assert sizing.total_ms == pytest.approx(sizing.prefill_ms + 199 * sizing.token_ms)
    assert sum(each.token_ms for each in sizing.by_part) == pytest.approx(sizing.token_ms)
    assert sizing.memory.weights_bytes == pytest.approx(2 * PARAMETERS, rel=1e-4)
    assert sizing.memory.kv_cache_bytes == 2 * CACHED * 2100 * 8
    assert (sizing.fits, sizing.complete, sizing.basis) == (True, True, "spec")


def test_a_prefill_takes_two_flops_for_each_weight_and_token(chip):
    sizing = placesim.llm(EIGHT_B, chip, prompt=512, batch=8)
    least_ms = 2 * (PARAMETERS - 2 * TABLE) * 512 / 1e11
    assert least_ms < sizing.ttft_ms < 1.15 * least_ms
    assert 8 * least_ms < sizing.prefill_ms < 8 * sizing.ttft_ms


def test_a_long_prompt_goes_in_chunks_that_attend_to_all_before_them(chip):
    times_ms = [placesim.llm(EIGHT_B, chip, prompt=n).ttft_ms for n in (2048, 2049, 4096, 32768)]
    assert times_ms == sorted(times_ms)
    matmuls, scores = 2 * (PARAMETERS - 2 * TABLE) * 32768, 32 * 4 * 4096 * 32768**2 / 2
    assert times_ms[-1] == pytest.approx((matmuls + scores) / 1e11, rel=0.1)


def test_a_larger_batch_reads_more_of_the_experts(chip):
    def time_experts_ms(batch):
        parts = placesim.llm(EXPERTS, chip, batch=batch, prompt=8).by_part
        return next(each.token_ms for each in parts if each.name == "experts")

    one_ms = 48 * 3 * 2048 * 768 * 2 / 1e9
    # Each of 16 tokens misses an expert with a chance of 120 in 128.
    expected = [8 * one_ms, 128 * (1 - (120 / 128) ** 16) * one_ms, 128 * one_ms]
    assert [time_experts_ms(n) for n in (1, 16, 128)] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("hw", ["tt-n150", "ascend-910b4", "iPhone 17 Pro", "cpu"])
def test_the_largest_batch_and_context_fit_and_one_more_does_not(tmp_path, hw):
    model = placesim.load(
        save_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 8, "vocab_size": 32000})
    )

    def size(**sizes):
        return placesim.llm(model, hw, **{"prompt": 4000, "output": 96, "batch": 2} | sizes)

    first = size()
    assert [size(batch=first.max_batch + more).fits for more in (0, 1)] == [True, False]
    many = size(batch=first.max_batch * 2)
    prompts = (many.max_context - 96 + more for more in (0, 1))
    assert [size(batch=many.batch, prompt=n).fits for n in prompts] == [True, False]


@pytest.mark.parametrize(
    ("hw", "tp"), [("tt-n300-x2", 2), ("ascend-910b3-x2", 2), ("apple-m4", 1), ("cpu", 1)]
)
def test_the_sampled_layers_give_the_time_of_the_whole_graph(tmp_path, hw, tp):
    path = save_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 6, "vocab_size": 32000})
    sizing = placesim.llm(path, hw, prompt=511, output=1)
    graph = placesim.load(path, model="decode", dims={"context": 512})
    whole = placesim.simulate(graph, hw, overrides={"llm.serve": True})
    kernels_ms = sum(each.token_ms for each in sizing.by_part if "host" not in each.name)
    assert (sizing.tp, sizing.hardware) == (tp, whole.hardware)
    assert kernels_ms == pytest.approx(whole.latency_ms, rel=0.03)


@pytest.mark.parametrize("name", DESIGNS)
def test_every_stack_answers_for_each_design(tmp_path, name):
    model = placesim.load(save_config(tmp_path, CONFIGS[name]))
    for hw in ("tt-p150", "ascend-a3", "apple-m4", "cpu"):
        sizing = placesim.llm(model, hw, prompt=100, output=20, batch=3)
        low_ms, high_ms = sizing.token_interval_ms
        assert sizing.complete
        assert 0 < low_ms <= sizing.token_ms <= high_ms
        assert sizing.ttft_ms <= sizing.prefill_ms


def test_tensor_parallelism_shares_the_weights_and_costs_communication():
    one, four = (placesim.llm(EIGHT_B, "ascend-910b2", tp=tp) for tp in (1, 4))
    assert four.memory.weights_bytes == pytest.approx(one.memory.weights_bytes / 4, rel=0.001)
    assert four.memory.kv_cache_bytes == one.memory.kv_cache_bytes / 4
    assert one.communication_pct == 0 < four.communication_pct
    assert four == placesim.llm(EIGHT_B, "ascend-910b2-x4")


def test_a_pipeline_shares_the_memory_and_gains_speed_only_from_more_users():
    def size(pp, batch):
        return placesim.llm(EIGHT_B, "ascend-910b2", pp=pp, batch=batch)

    whole, staged = size(1, 1), size(4, 1)
    # The last stage has eight layers and the head.
    stage = (PARAMETERS - 2 * TABLE) / 4 + TABLE
    assert staged.memory.weights_bytes == pytest.approx(2 * stage, rel=0.001)
    assert whole.token_ms < staged.token_ms < 1.1 * whole.token_ms
    assert size(4, 256).tokens_per_s > 1.5 * size(1, 256).tokens_per_s


def test_data_parallel_attention_shares_out_the_users():
    together, apart = (placesim.llm(EXPERTS, "ascend-a3", tp=tp, ep=8, batch=64) for tp in (8, 1))
    assert together.chips == apart.chips == 8
    # Eight chips keep two copies of each of the four KV heads.
    assert together.memory.kv_cache_bytes == 2 * apart.memory.kv_cache_bytes


def test_a_precision_for_one_layer_changes_only_that_layer(chip):
    plain = placesim.llm(EIGHT_B, chip).memory.weights_bytes
    narrow = placesim.llm(EIGHT_B, chip, overrides={"weights:model.layers.3.mlp*": "int8"})
    assert plain - narrow.memory.weights_bytes == pytest.approx(3 * 4096 * 14336, rel=0.001)


@pytest.mark.parametrize(
    "options", ["--hw ascend-910b4 --batch 200", "--hw tt-n150-x2 --prompt 100000 --batch 4"]
)
def test_each_piece_of_advice_gives_its_figures_when_its_flags_are_added(cli, options):
    command = ["llm", EIGHT_B, *options.split(), "--json"]
    first = json.loads(cli(*command)[1])
    assert first["fits"] is False
    assert first["failures"]
    assert first["advice"]
    for advice in first["advice"]:
        after = json.loads(cli(*command, *shlex.split(advice["flags"]), "--no-advice")[1])
        assert (after["fits"], after["total_ms"]) == (True, pytest.approx(advice["latency_ms"]))


@pytest.fixture(scope="module")
def search():
    chips = ["ascend-910b3", "tt-p150", "apple-m4-max"]
    return placesim.search_llm(EIGHT_B, chips, max_chips=2, max_token_ms=30, max_ttft_ms=400)


def test_a_search_keeps_to_its_limits_and_ranks_by_the_rate_of_a_chip(search):
    rates = [each.tokens_per_s_per_chip for each in search.options]
    assert rates == pytest.approx(sorted(rates, reverse=True))
    assert search.simulated > len(search.options) > 20
    assert len({each.precision for each in search.options}) > 2
    for each in search.options:
        assert each.fits
        assert (each.chips <= 2, each.token_ms <= 30, each.ttft_ms <= 400) == (True,) * 3
        better = (
            o
            for o in search.options
            if o.tokens_per_s_per_chip > each.tokens_per_s_per_chip * 1.0001
        )
        assert not (each.pareto and any(o.token_ms < each.token_ms for o in better))


def test_an_options_flags_give_its_figures(cli, search):
    for option in search.options[:: len(search.options) // 4]:
        again = json.loads(
            cli("llm", EIGHT_B, *shlex.split(option.flags), "--json", "--no-advice")[1]
        )
        figures = json.loads(json.dumps(search.to_dict()["options"][search.options.index(option)]))
        assert all(again[key] == figures[key] for key in again.keys() & figures.keys())


def test_the_plot_has_a_line_for_each_chip(search):
    from matplotlib.figure import Figure

    ax = plots.throughput(search, Figure().subplots())
    assert {each.get_label() for each in ax.lines} == {each.chip for each in search.options}


def test_a_search_without_an_answer_says_what_came_nearest(cli):
    status, out, _ = cli("llm", EIGHT_B, "--hw", "ane", "--search", "--max-token-ms", 0.1)
    assert status == 0
    assert "No option that fits meets the limits. The quickest first token" in out


def test_a_config_on_a_system_is_one_rank_in_every_verb(tmp_path):
    graph = placesim.load(save_config(tmp_path, LLAMA), model="decode")
    scenario = placesim.Scenario(graph, "tt-n300-x2")
    result = scenario.simulate()
    assert sum(op.type == "all_reduce" for op in result.ops) == 5
    rank = placesim.simulate(
        placesim.load(tmp_path / "model.config.json", model="decode", dims={"tp": 2}), "tt-n300"
    )
    [row] = placesim.compare(scenario, plan=False).rows
    rows = placesim.sweep(scenario, {"tp": [1, 2]}).rows
    assert result.latency_ms == rank.latency_ms == row.default_ms == rows[1]["latency_ms"]
    assert placesim.review(scenario).result.hardware == "tt-n300-x2"
    for asked in (scenario, scenario.set({"llm.serve": True})):
        tiling = asked.tile()
        placesim.save(tiling.plan, tmp_path / "plan.json")
        replays = (
            placesim.simulate(each) for each in (tiling.plan, placesim.load(tmp_path / "plan.json"))
        )
        assert [each.latency_ms for each in replays] == [tiling.latency_ms] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hw ane --prompt 0", "--prompt 0: it must be a whole number from 1"),
        ("--hw ane --batch 0", "--batch 0: it must be a whole number from 1"),
        ("--hw ane --output -1", "--output -1: it must be a whole number from 1"),
        ("--hw ane --batch 99999999999", "the limit is 1,048,576"),
        ("--hw ane --prompt 131000 --output 100", "past the model's limit of 131,072 tokens"),
        ("--hw ane --tp 2", "runs a model on one chip. tp can be 1"),
        ("--hw ascend --tp 0", "tp=0: it must be from 1 to 1,024"),
        ("--hw ascend --tp 3", "cannot share 32 heads evenly. tp can be 1, 2, 4, 8, 16 or 32"),
        ("--hw ascend --ep 2", "the model has no experts"),
        ("--hw t3k --tp 8 --pp 2", "tp=8 pp=2 needs 16 chips, and tt-n300-x8 has 8"),
        ("--hw ane --hw cpu", "several --hw need --search"),
        ("--hw ane --max-chips 2", "--max-chips needs --search"),
        ("--hw ane --search --max-chips 0", "--max-chips 0: it must be from 1"),
        ("--hw ane --search --max-ttft-ms nan", "--max-ttft-ms nan: it must be a number"),
        ("--hw ane --search --tp 2", "there is no split to try"),
        ("--hw ane --set llm.most_batch=-1", "llm.most_batch: input should be greater"),
        ("--hw ane --set weigths=int8", "unknown key 'weigths'. Did you mean 'weights'?"),
    ],
)
def test_bad_input_gets_one_line(cli, options, message):
    status, out, error = cli("llm", EIGHT_B, *options.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_another_kind_of_model_is_sent_to_simulate(cli):
    assert "no config of a language model" in cli("llm", "zoo:resnet18", "--hw", "ane")[2]


@settings(max_examples=15)
@given(st.integers(1, 300), st.integers(1, 20000), st.sampled_from([1, 2]))
def test_more_users_never_take_less_memory_or_time(batch, prompt, pp):
    few, many = (
        placesim.llm("zoo:llama-3.2-1b", "ascend-910b3", batch=n, prompt=prompt, pp=pp)
        for n in (batch, 2 * batch)
    )
    assert many.memory.free_bytes < few.memory.free_bytes
    assert many.total_ms >= few.total_ms
    assert few.max_batch == many.max_batch
    assert few.fits == (batch <= few.max_batch)
