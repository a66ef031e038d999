"""Fitting factors and intervals to measurements. docs/fitting.md gives the method."""
