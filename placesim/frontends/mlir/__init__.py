"""MLIR text: one tolerant parser, and a table for each dialect."""
