"""The cells of a line of a table, whether it was pasted, written as Markdown or saved as CSV."""

import csv

DELIMITERS = "|\t;,"


def split(line: str, delimiter: str) -> list[str]:
    """A line's cells, stripped."""
    if delimiter == "|":
        return [cell.strip(" \t`") for cell in line.strip().strip("|").split("|")]
    try:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    except csv.Error:
        return [line]


def unwrapped(line: str) -> str | None:
    """A line of code out of the cell that a gist's page shows it in, or None if it is in none."""
    line = line.rstrip()
    return line[1:].rstrip("| ") if len(line) > 1 and line[0] == line[-1] == "|" else None
