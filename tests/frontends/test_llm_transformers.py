"""A config's graph has the parameters and the FLOPs of the model that transformers builds."""

import pytest

import placesim
from llms import CONFIGS, save_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

BATCH, SEQ = 2, 128


def build(config):
    made = transformers.AutoConfig.for_model(**config)
    code = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(made, **code).eval().requires_grad_(False)


def count_flops(run):
    from torch.utils.flop_counter import FlopCounterMode

    # The counter leaves out a triangular solve, which has the FLOPs of a full matmul at the most.
    def count_solve(system, given, *_, **__):
        return 2 * system.numel() * given[-1]

    solve = {torch.ops.aten.linalg_solve_triangular: count_solve}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=solve) as counter:
        run()
    return counter.get_total_flops()


def count_own_flops(graph):
    flops = placesim.inspect(graph).flops
    return flops["conv"] + flops["matmul"] + flops["attention"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_prefill_has_the_parameters_and_the_flops_of_transformers(name, tmp_path):
    model, ids = build(CONFIGS[name]), torch.randint(1024, (BATCH, SEQ))
    # The config as transformers saves it has every key, and the small one relies on defaults.
    model.config.save_pretrained(tmp_path / "saved")
    flops = count_flops(lambda: model(ids, logits_to_keep=torch.tensor([SEQ - 1]), use_cache=False))
    for path in (tmp_path / "saved", save_config(tmp_path, CONFIGS[name])):
        graph = placesim.load(path, dims={"batch": BATCH, "seq": SEQ})
        assert placesim.inspect(graph).parameter_elements == model.num_parameters()
        assert count_own_flops(graph) == pytest.approx(flops, rel=0.001)


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral", "gpt2", "gemma4_text"])
def test_a_decode_step_has_the_flops_of_transformers(name, tmp_path):
    model, ids = build(CONFIGS[name]), torch.randint(1024, (BATCH, SEQ))
    with torch.no_grad():
        cache = model(ids[:, 1:]).past_key_values
    flops = count_flops(lambda: model(ids[:, :1], past_key_values=cache))
    dims = {"batch": BATCH, "context": SEQ}
    graph = placesim.load(save_config(tmp_path, CONFIGS[name]), model="decode", dims=dims)
    assert count_own_flops(graph) == pytest.approx(flops, rel=0.001)
