"""Integer arithmetic."""


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def round_up(size: int, step: int) -> int:
    """Return the least multiple of `step` that is not below `size`."""
    return ceil_div(size, step) * step
