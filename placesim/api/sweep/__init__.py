"""Advice, `compare` and `sweep`, which edit scenarios and run them."""
