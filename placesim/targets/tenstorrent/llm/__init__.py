"""The vendor's own stack for language models."""
