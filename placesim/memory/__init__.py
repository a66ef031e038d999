"""Live ranges, memory use and allocators."""
