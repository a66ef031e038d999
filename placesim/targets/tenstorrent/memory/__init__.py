"""A replay of tt-metal's allocator, and the remedies for what fails in it."""
