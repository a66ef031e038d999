"""A graph to a program of kernels, in terms that hold for every target."""
