"""The kernels that run an op under a config, and the configs that are worth trying."""
