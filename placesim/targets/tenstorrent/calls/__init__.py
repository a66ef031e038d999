"""Ops as the calls that TT-NN would get, which are checked and printed."""
