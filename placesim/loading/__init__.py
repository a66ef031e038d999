"""A path to a graph: reading, joining a plan to its shapes, and binding sizes."""
