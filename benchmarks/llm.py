"""Time whole `llm` commands: DeepSeek-V3 on 16 chips, and searches of many options."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

PLANS = Path(__file__).parents[1] / "plans"
# The sizes in DeepSeek-V3's technical report.
DEEPSEEK_V3 = {
    **{"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168},
    **{"num_attention_heads": 128, "intermediate_size": 18432, "vocab_size": 129280},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"max_position_embeddings": 163840, "torch_dtype": "bfloat16"},
}
_ROUNDS = 5


def time_command(config, options):
    """Return the least time of a command in seconds, and how many options it simulated."""
    command, times_s = [sys.executable, "-m", "placesim", "llm", config, *options.split()], []
    for _ in range(_ROUNDS):
        start = perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times_s.append(perf_counter() - start)
    printed = subprocess.run([*command, "--json"], check=True, capture_output=True).stdout
    return min(times_s), json.loads(printed).get("simulated", 1)


def main():
    with TemporaryDirectory() as folder:
        deepseek = Path(folder, "deepseek-v3.config.json")
        deepseek.write_text(json.dumps(DEEPSEEK_V3))
        llama, qwen = PLANS / "llama-3.1-8b.config.json", PLANS / "qwen3-30b-a3b.config.json"
        print(
            "| Model | Options of `llm` | Options simulated | Seconds |\n| --- | --- | --: | --: |"
        )
        for config, options in (
            (deepseek, "--hw ascend-a3 --tp 16 --ep 16 --set activations=int8"),
            (llama, "--hw ascend-910b3 --hw ascend-a3 --hw tt-p150 --search --max-chips 64"),
            (qwen, "--hw ascend-a3 --hw tt-p150 --search"),
            (deepseek, "--hw ascend-a3 --search --max-chips 128"),
        ):
            time_s, count = time_command(config, options)
            name = config.name.removesuffix(".config.json")
            print(f"| {name} | `{options}` | {count:,} | {time_s:.2f} |", flush=True)


if __name__ == "__main__":
    main()
