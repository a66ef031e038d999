"""The words for the diagnostics of `llm` on Ascend."""

from collections.abc import Sequence

from placesim.formatting import list_names
from placesim.ir.diagnostics import Message


def _word_idle_settings(keys: Sequence[str]) -> str:
    return (
        f"vllm-ascend's kernels and its host do not depend on {list_names(keys)}. "
        "rules.mode=eager stands for --enforce-eager, and llm.launch_ms is the time of a launch."
    )


MESSAGES: dict[str, Message] = {
    "graph": "Each decode step replays one captured graph, as is the default since vllm-ascend "
    "0.21. Older releases capture only pieces, and their host can double a step's time.",
    "eager": "vLLM runs with --enforce-eager, so a step takes at least as long as the host needs "
    "to launch its kernels. Hosts differ, so set llm.launch_ms if you know yours.",
    "dispatch": "The experts' tokens are sent by {decode} in decode and {prefill} in prefill.",
    "unlisted": "vllm-ascend does not list '{model_type}' models for the {generation}, so this one "
    "may not run there.",
    "fp16": "The 310P has no bf16, so the model runs in fp16, as with --dtype float16.",
    "requantised": "The checkpoint's {form} weights do not load as they are. They are taken to "
    "have been quantised again to {scheme}, the nearest form that this chip runs.",
    "narrow_floats": "The 950 reads {form} weights, which are costed as the integers of {scheme}.",
    "no_int4": "The 310P reads no int4 weights, so W8A8 is simulated in their place.",
    "no_scheme": "vllm-ascend has no {scheme} method for {what} on this chip. The figures are for "
    "CANN's kernel of those types, which a plugin of your own would have to call.",
    "no_unpacking": "No kernel of this chip is known to read quantised weights beside float "
    "inputs. --set activations=int8 gives W8A8, which it has.",
    "untimed": "No timed request had this chip's generation with this kind of attention and this "
    "precision, so the intervals are assumed.",
    "idle_settings": _word_idle_settings,
    "atc": "vllm-ascend does not run on this chip. The model is taken to be exported in fp16 with "
    "static shapes: it reads prompts {tokens} tokens at a time, and always attends to the whole "
    "cache.",
}
