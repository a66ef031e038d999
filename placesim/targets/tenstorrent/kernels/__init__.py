"""TT-NN's kernels: how each splits its work, its circular buffers and its counters."""
