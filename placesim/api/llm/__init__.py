"""`llm`: the speed and the memory of a language model, and the search for its hardware."""
