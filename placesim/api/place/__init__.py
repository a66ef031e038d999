"""`place`: the best devices, on one chip, on a system or for a task graph."""
