"""Measurements and terms in, factors and intervals out. docs/fitting.md gives the method."""
