"""Time language models under ONNX Runtime GenAI on one thread, beside what `llm` predicts.

`python benchmarks/cpu_llm.py FOLDER [PROFILE]` needs onnxruntime-genai, onnx-ir, torch and
transformers. It builds each model in int4 from random weights, which do not change the time, and
keeps it in the folder. PROFILE is this machine's, from `placesim calibrate`.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime_genai as genai

import placesim

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
MODELS = {
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "Qwen2.5-0.5B": ("qwen2", 24, 896, 4864, 14, 2, 64, 151936),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256),
}
PROMPTS, _OUTPUT, _ROUNDS = (64, 512), 17, 3
_BUILD = """
import sys, tokenizers, transformers
from onnxruntime_genai.models import builder
source, built = sys.argv[1:]
words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
config = transformers.AutoConfig.from_pretrained(source)
transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(source)
options = builder.parse_extra_options(None, source, built, "int4", "cpu", built, ["hf_token=false"])
builder.create_model(None, source, built, "int4", "cpu", built, **options)
"""


def build(name, folder):
    """Return the folder of a model's config, and that of its build."""
    source, built = Path(folder, name), Path(folder, f"{name}-int4")
    if not (built / "genai_config.json").exists():
        source.mkdir(parents=True, exist_ok=True)
        config = dict(zip(_KEYS, MODELS[name], strict=True))
        config |= {"tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
        (source / "config.json").write_text(json.dumps(config))
        subprocess.run([sys.executable, "-c", _BUILD, source, built], check=True, stdout=sys.stderr)
    return source, built


def time_request_ms(built, prompt):
    """Return the least time to the first token, and the least of the median decode steps."""
    config = genai.Config(str(built))
    threads = {"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}
    config.overlay(json.dumps(threads))
    model, rounds = genai.Model(config), []
    for _ in range(_ROUNDS):
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=prompt + _OUTPUT, min_length=prompt + _OUTPUT)
        generator, times = genai.Generator(model, params), [perf_counter()]
        generator.append_tokens(np.arange(3, prompt + 3, dtype=np.int32))
        while not generator.is_done():
            generator.generate_next_token()
            times.append(perf_counter())
        first_ms, *steps_ms = np.diff(times) * 1e3
        rounds.append((first_ms, median(steps_ms)))
    return np.min(rounds, axis=0)


def main(folder, profile="cpu"):
    print("| Model | Prompt | First token, ms | placesim | Each token, ms | placesim |")
    print("| --- | --: | --: | --: | --: | --: |")
    for name in MODELS:
        source, built = build(name, folder)
        for prompt in PROMPTS:
            first_ms, token_ms = time_request_ms(built, prompt)
            ours = placesim.llm(source, profile, prompt=prompt, output=_OUTPUT)
            print(
                f"| {name} | {prompt} | {first_ms:,.0f} | {ours.ttft_ms / first_ms:.2f}x | "
                f"{token_ms:.1f} | {ours.token_ms / token_ms:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
