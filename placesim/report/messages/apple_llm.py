"""The words for the diagnostics of language models on Apple's chips."""

from placesim.formatting import format_bytes, pluralise
from placesim.ir.diagnostics import Message


def _describe_ane(chunks: int, length: int, tokens: int, layers: str, head: str) -> str:
    return (
        f"The package is laid out as ANEMLL's: {pluralise(chunks, 'chunk')} of layers in {layers}, "
        f"a head in {head}, and an embedding on the CPU. A prompt goes in batches of {tokens}. "
        f"Every step works through the whole cache, which is compiled for {length:,} tokens; "
        "--set llm.cache_length gives another length."
    )


def _describe_mapped_table(size_bytes: int) -> str:
    return (
        f"The app reads each layer's own embeddings from a mapped file, of "
        f"{format_bytes(size_bytes)} in int8, which is not counted as memory."
    )


MESSAGES: dict[str, Message] = {
    "ane": _describe_ane,
    "gpu": "The package is one stateful Core ML model for the GPU, with weights in {layers} and "
    "fused attention. Every step works through the whole cache, which is compiled for {length:,} "
    "tokens; --set llm.cache_length gives another length.",
    "core_ai": "The model runs on the GPU under Core AI, with weights in {layers} and room in its "
    "cache for {length:,} tokens.",
    "not_on_ane": "The ANE does not run {obstacle}, so the model goes to the GPU.",
    "checkpoint": "The checkpoint's {name} matrices are taken to be exported as {dtype}, which is "
    "the nearest form that this device runs. Its other weights stay in fp16.",
    "state_dtype": "Core ML keeps a state only in fp16, so a cache in {dtype} needs a runtime or a "
    "packing of your own.",
    "wider_cache": "The checkpoint asks for a cache of {bits} bits, but a state is kept in fp16.",
    "mapped_table": _describe_mapped_table,
    "palettes_on_gpu": "Palettes have been timed on the GPU at several times this prediction, as "
    "they are unpacked there. Give --set weights=int4.",
    "untimed": "No timing that the stack rests on has {what}, so the intervals are wider.",
    "unknown_type": "No public tool is known to export a model of type {model_type} for the "
    "{device}. It is taken to be written as the others are.",
    "long_cache": "No cache of over {longest:,} tokens has been timed, so the intervals are wide.",
    "one_turn": "A step takes a batch of {batch}, so this is one turn, with the caches of all "
    "{users} users. --set llm.most_batch=0 puts them all in one step.",
}
