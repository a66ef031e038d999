"""The words for the diagnostics of `llm` that no one stack has to itself."""

from placesim.formatting import format_ms, format_number, pluralise
from placesim.ir.diagnostics import Message
from placesim.results.llm import LlmOption


def _describe_best(best: LlmOption) -> str:
    chip, user = map(format_number, (best.tokens_per_s_per_chip, best.tokens_per_s_per_user))
    return (
        f"{best.chip if best.chips == 1 else best.hardware} gives the most for each chip: "
        f"{chip} tokens/s, with {pluralise(best.batch, 'user')} at {user} tokens/s each."
    )


def _describe_nearest(ttft_ms: float, token_ms: float) -> str:
    return (
        f"No option that fits meets the limits. The quickest first token takes "
        f"{format_ms(ttft_ms)}, and the quickest decode step {format_ms(token_ms)}."
    )


MESSAGES: dict[str, Message] = {
    "scope": "The requests arrive together and are all alike. Queueing, prefix caching and "
    "speculative decoding are not modelled.",
    "idle_chips": "This copy of the model uses {used} of the system's {chips} chips. The others "
    "could hold further copies.",
    "data_parallel": "Attention is data parallel: {groups} groups of {chips} each take their own "
    "part of the batch, and all share the experts.",
    "turns": "A step of {stack} takes a batch of at most {most}, so the users take turns.",
    "experts": "Tokens are taken to pick their experts at random. A real router's favourites make "
    "a step read fewer experts, and load the chips less evenly.",
    "best": _describe_best,
    "of_best": "Of the best option: {remark}",
    "none_fits": "No option fits. Allow more chips with --max-chips, or shorten the requests.",
    "none_in_time": _describe_nearest,
    "precisions": "The options differ in precision, so check the model's accuracy at the one that "
    "you choose.",
    "failed": "Some options on {chip} could not be simulated: {error}",
}
