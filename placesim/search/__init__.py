"""Searches that yield choices. They know no vendor."""
