"""The words for the diagnostics of tt-transformers."""

from placesim.ir.diagnostics import Message

MESSAGES: dict[str, Message] = {
    "half_a_card": "This uses one of an n300's two chips. Add --tp 2 for the whole card, or give "
    "--hw t3k for four cards.",
    "other_architecture": "tt-transformers is not known to run {model_type} models. This is a port "
    "in the manner of its layers, which someone would have to write.",
    "mixtral_chips": "tt-transformers runs Mixtral only on eight chips, with one expert on each.",
    "other_split": "tt-transformers has no pipeline stages, and deals out only Mixtral's experts. "
    "This split is costed with TT-NN's collectives, and someone would have to write it.",
    "indexer": "The indexer's scores are counted, but not the choice of the best keys from them, "
    "for which TT-NN has no fast kernel.",
    "galaxy": "The 32 chips are a Galaxy's mesh of 8 by 4. The vendor also has a separate, much "
    "faster program for Llama 70B on a Galaxy, which is not modelled.",
    "checkpoint": "The chip has no kernels for {form}, so the checkpoint's quantised matrices are "
    "converted to {dtype}, or to the stack's own type where that is narrower.",
    "padded_prompt": "The prompt of {prompt:,} tokens is padded to {padded:,}.",
    "sampling": "The host reads the logits and picks each user's token. Sampling on the chips is "
    "not modelled.",
}
