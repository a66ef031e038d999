"""Kernel configs for the terminal: which dtypes have a kernel, and which one serves a call."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import clip, pluralise
from placesim.report.layout import Cell, remarks, section, table, text
from placesim.results.inspection import Summary
from placesim.results.kernel_configs import Binary, KernelTable, Lookup

_MOST_ROWS = 60
_MOST_SERVING = 6
_WIDTH = 96
_MISS = ": unless the op's wrapper casts it first, the launch fails, with no fallback"


def page(summary: Summary) -> RenderableType:
    """Return what `placesim inspect` prints for a kernel config."""
    first, *others = summary.kernels
    title = text(summary.model if others else first.op_type, "bold")
    facts = [pluralise(summary.kernel_count or 0, "kernel")]
    facts += [f"in {len(summary.kernels):,} configs"] if others else []
    facts += [f"for {first.soc}"] if first.soc and not others else []
    title.append_text(text(f"  {' '.join(facts)}", "not bold dim"))
    body: list[RenderableType]
    if summary.lookup:
        body = [Text(), table("lw", _describe_lookup(summary.lookup))]
    else:
        body = list(_render_configs(summary.kernels) if others else _render_matrix(first))
    return Group(title, *body, *remarks((), summary.warnings))


def _describe_lookup(lookup: Lookup) -> Iterator[tuple[Cell, Cell]]:
    yield "Call", lookup.signature
    for at, binary in enumerate(lookup.served_by[:_MOST_SERVING]):
        yield "" if at else "Served by", text(binary.name, "bold green")
        yield "", _format_signature(binary)
    if more := len(lookup.served_by[_MOST_SERVING:]):
        yield "", f"and {more:,} more in --json. Give every tensor to tell them apart."
    if lookup.nearest:
        yield "Served by", text("no kernel", "bold red").append(_MISS, "not bold default")
        yield "Because", "; ".join(lookup.differences)
        yield "Nearest", text(lookup.nearest.name, "bold")
        yield "", _format_signature(lookup.nearest)


def _format_signature(binary: Binary) -> str:
    attrs = "".join(f" {k}={'|'.join(map(str, values))}" for k, values in binary.attrs.items())
    return f"{', '.join(binary.inputs)} -> {', '.join(binary.outputs)}{attrs}"


def _render_matrix(config: KernelTable) -> Iterator[RenderableType]:
    """Lay inputs down and outputs across, or if that is too wide, list each row's outputs."""
    served: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for binary in config.binaries:
        inputs = (*binary.inputs, *["none"] * (len(config.inputs) - len(binary.inputs)))
        served[inputs][", ".join(binary.outputs) or "none"] += 1
    outputs = sorted({each for counts in served.values() for each in counts})
    shown = sorted(served.items())[:_MOST_ROWS]
    columns = zip(config.inputs, *served, strict=True)
    taken = sum(max(map(len, column)) + 2 for column in columns)
    heading = f"{pluralise(len(served), 'set')} of inputs by "
    heading += pluralise(len(outputs), "output type")
    if taken + sum(len(each) + 2 for each in outputs) < _WIDTH:
        rows: list[tuple[Cell, ...]] = [
            (*inputs, "->", *(_format_count(counts[each]) for each in outputs))
            for inputs, counts in shown
        ]
        header = (*config.inputs, "", *outputs)
        yield section(heading, table("l" * len(header), rows, header))
    else:
        pairs = ((", ".join(inputs), " | ".join(counts)) for inputs, counts in shown)
        names = (", ".join(config.inputs), ", ".join(config.outputs))
        yield section(heading, table("ww", pairs, names))
    hints = []
    if len(served) > len(shown):
        hints.append(f"{len(served) - len(shown):,} more sets are in --json.")
    if config.rules:
        hints.append(f"{clip('; '.join(config.rules), 400)}.")
    example = _format_signature(config.binaries[0])
    hints.append(f"To ask which kernel serves a call: --signature '{example}'")
    yield from remarks(hints, ())


def _format_count(count: int) -> Text:
    return text("-", "dim") if not count else text("yes" if count == 1 else f"x{count}", "green")


def _render_configs(configs: Sequence[KernelTable]) -> Iterator[RenderableType]:
    def list_first_dtypes(config: KernelTable) -> str:
        firsts = (each.inputs[0].partition(":")[0] for each in config.binaries if each.inputs)
        return " ".join(sorted(set(firsts)))

    rows = (
        (clip(each.op_type, 40), each.soc or "", f"{len(each.binaries):,}", list_first_dtypes(each))
        for each in sorted(configs, key=lambda each: (each.op_type, each.soc or ""))
    )
    yield Text()
    yield table("llrw", rows, ("op", "chip", "kernels", "dtypes of the first input"))
    yield from remarks(["--model OP or --model CHIP/OP shows one config in full."], ())
