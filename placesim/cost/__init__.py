"""Kernels to times and intervals, from the cost model and from measurements."""
