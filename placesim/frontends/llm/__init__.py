"""Language models: a Hugging Face config as an architecture, and the graph of one step of it."""
