"""Reading a Hugging Face config: its keys, its quantisation, its steps and where it is found."""

import csv
import json
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from helpers import damaged, renumbered
from llms import CONFIGS, DESIGNS, LLAMA, LLAMA_8B, save_config
from placesim import PlacesimError

# A layer of LLAMA has q and o of 256 x 256, k and v of 64 x 256, and three of 512 x 256.
ATTENTION, MLP, TABLE, NORMS = 2 * 65536 + 2 * 16384, 3 * 131072, 1024 * 256, 5 * 256


@pytest.fixture
def read(tmp_path):
    return lambda config, **options: placesim.load(save_config(tmp_path, config), **options)


def count_bytes(graph):
    return placesim.inspect(graph).parameter_bytes


def test_every_published_config_has_the_count_of_transformers(data):
    folder = data / "data" / "llm"
    rows = list(csv.DictReader((folder / "parameters.csv").read_text().splitlines()))
    assert len(rows) > 50
    for row in rows:
        graph = placesim.load(folder / row["file"], model="decode")
        assert placesim.inspect(graph).parameter_elements == int(row["parameters"]), row["file"]
        assert not any("unknown" in each for each in graph.notes), row["file"]


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_llamas_config_gives_the_zoos_graph(read, phase):
    graph = read(LLAMA_8B | {"num_hidden_layers": 2}, model=phase)
    assert graph.ops == placesim.load(f"zoo:llama-3.1-8b-{phase}", dims={"layers": 2}).ops


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_each_design_is_counted_whole_on_each_family_and_is_saved(read, tmp_path, name, phase):
    graph = read(CONFIGS[name], model=phase, dims={"batch": 2, "context": 96, "seq": 3})
    assert all(placesim.simulate(graph, hw).complete for hw in ("ane", "tt-p150", "ascend", "cpu"))
    placesim.save(graph, tmp_path / "plan.json")
    assert placesim.load(tmp_path / "plan.json").ops == graph.ops


def test_a_window_limits_the_cache_and_a_linear_layer_has_a_state(read):
    def list_caches(name):
        graph = read(CONFIGS[name], model="decode", dims={"context": 2000})
        return [each.shape for each in graph.inputs if each.name.endswith(("_cache", "_state"))]

    assert list_caches("gpt_oss") == [(1, 2, 128, 64)] * 2 + [(1, 2, 2000, 64)] * 2
    assert list_caches("qwen3_next")[:2] == [(1, 2 * 2 * 32 + 4 * 64, 3), (1, 4, 32, 64)]
    assert list_caches("deepseek_v3") == [(1, 1, 2000, 64 + 32)] * 2


def test_the_text_model_of_a_multimodal_config_is_read(read):
    outer = {
        "model_type": "llava",
        "vision_config": {"hidden_size": 7},
        "tie_word_embeddings": True,
    }
    graph = read(outer | {"text_config": LLAMA})
    assert placesim.inspect(graph).parameter_elements == 2 * (ATTENTION + MLP) + TABLE + NORMS
    assert any("Images and audio are not counted" in each for each in graph.notes)


INT4 = {"num_bits": 4, "type": "int", "group_size": 32}
GROUPS = {"group_0": {"targets": ["Linear"], "weights": INT4}}


@pytest.mark.parametrize(
    ("block", "layer_bytes"),
    [
        # Each group of 128 has a 16-bit scale and a 4-bit zero point.
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, (ATTENTION + MLP) * 532 / 1024),
        ({"quant_method": "gptq", "bits": 8, "group_size": 64}, (ATTENTION + MLP) * 67 / 64),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            (ATTENTION + MLP) * (1 + 4 / 16384),
        ),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            2 * ATTENTION + MLP * 17 / 32,
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": GROUPS}
            | {"ignore": ["lm_head", "re:.*mlp\\.(gate|up|down)_proj.*"]},
            ATTENTION * 18 / 32 + 2 * MLP,
        ),
        (
            {"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1"]},
            ((ATTENTION + MLP) * 9 / 16 + 2 * (ATTENTION + MLP)) / 2,
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, (ATTENTION + MLP) * 36 / 64),
    ],
)
def test_a_quantised_checkpoint_has_its_stored_size(read, block, layer_bytes):
    graph = read(LLAMA | {"quantization_config": block})
    assert count_bytes(graph) == 2 * layer_bytes + 2 * (2 * TABLE + NORMS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, 'model_type is "mamba": placesim does not know'),
        ({"model_type": None}, "model_type: this key is required"),
        ({"hidden_size": None}, "hidden_size: this key is required"),
        ({"intermediate_size": None}, "intermediate_size: this key is required"),
        ({"vocab_size": 0}, "vocab_size is 0: it must be a whole number from 1"),
        ({"hidden_size": 2**60}, "hidden_size is 1152921504606846976: it must be"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000: .* to 1,000"),
        ({"num_attention_heads": "8"}, 'num_attention_heads is "8"'),
        ({"num_key_value_heads": 3}, "num_key_value_heads: 3 does not divide 8 heads"),
        ({"num_local_experts": 8}, "num_local_experts is 8: placesim does not know this key"),
        ({"sliding_window": 64}, "sliding_window is 64: placesim does not know this key"),
        ({"layer_types": ["full_attention", "mamba"]}, "layer_types: layer 1 is 'mamba'"),
        ({"hidden_act": "xielu"}, 'hidden_act is "xielu": placesim knows gelu'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is .*generate text"),
        ({"model_type": "falcon", "alibi": True}, "alibi is true"),
        ({"quantization_config": {"quant_method": "aqlm"}}, 'config.quant_method is "aqlm"'),
        (
            {"quantization_config": {"quant_method": "fp8", "ignore": ["re:(.*)*x"]}},
            "ignore: .* has too many repeats",
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_name(read, changes, message):
    with pytest.raises(PlacesimError, match=rf"model\.config\.json: .*{message}"):
        read(LLAMA | changes)


def test_an_unknown_key_that_names_no_work_is_noted(read):
    assert "taken to change no work: author." in read(LLAMA | {"author": "x"}).notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"seq": 4097}}, "seq=4097 is past the model's limit of 4,096 tokens"),
        ({"model": "decode", "dims": {"context": 5000}}, "context=5000 is past the model's limit"),
        ({"model": "decode", "dims": {"context": 4, "seq": 8}}, "does not fit a cache"),
        ({"model": "train"}, "--model: unknown step 'train'"),
        ({"dims": {"batch": 2**30}}, "batch=1073741824: the limit is"),
        ({"dims": {"layers": 1}}, "unknown dimension 'layers'"),
    ],
)
def test_sizes_that_the_model_cannot_take_are_refused(read, options, message):
    with pytest.raises(PlacesimError, match=message):
        read(LLAMA, **options)


def test_yarn_lengthens_the_limit(read):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert read(LLAMA | {"rope_scaling": yarn}, dims={"seq": 16384}).inputs[0].shape == (1, 16384)


def test_a_config_is_named_after_its_folder_and_read_as_windows_saves_it(tmp_path):
    plain = placesim.load(save_config(tmp_path / "My-Model", LLAMA, "config.json").parent)
    assert plain.name == "My-Model"
    path = tmp_path / "org--Other.config.json"
    path.write_text(json.dumps(LLAMA, indent=4), "utf-16", newline="\r\n")
    assert (placesim.load(path).name, placesim.load(path).ops) == ("Other", plain.ops)


def test_a_config_comes_from_the_hubs_cache_and_a_hub_that_is_down_is_named(tmp_path):
    pytest.importorskip("huggingface_hub")
    repository = tmp_path / "models--org--Tiny"
    save_config(repository / "snapshots" / ("a" * 40), LLAMA, "config.json")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    with socket.socket() as unused:  # It is bound but does not listen, so it refuses.
        unused.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1",
        }
        settings = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path)}
        cached, absent = (
            subprocess.run(
                [sys.executable, "-m", "placesim", "inspect", name],
                capture_output=True,
                text=True,
                env=settings,
            )
            for name in ("hf:org/Tiny", "hf:org/Absent")
        )
    assert (cached.returncode, cached.stdout.split()[0]) == (0, "Tiny")
    assert absent.returncode == 2
    [line] = absent.stderr.splitlines()
    assert line.startswith("placesim: error: hf:org/Absent: the hub cannot be reached")


TEXTS = st.sampled_from([json.dumps(CONFIGS[name]) for name in DESIGNS])


@settings(max_examples=60)
@given(TEXTS.flatmap(lambda text: damaged(text) | renumbered(text)))
def test_a_damaged_config_is_read_or_refused_with_its_name(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(text)
    try:
        outcome = placesim.inspect(placesim.load(path)).parameter_elements > 0
    except PlacesimError as error:
        outcome = str(error).startswith(str(path))
    assert outcome
