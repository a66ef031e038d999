"""How a language model is run on a CPU, or on a chip that a roofline describes."""

from placesim.lowering.llm_stack import LlmStack


class DecodingLoop(LlmStack):
    """A loop that calls one graph for each token."""
