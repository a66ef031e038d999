"""The `llm` command."""

from typing import Annotated, Any

import typer
from rich.console import Group

import placesim
from placesim.cli import options
from placesim.cli.output import save_plot, show
from placesim.errors import PlacesimError
from placesim.report import layout


def _count(text: str) -> Any:
    return typer.Option(metavar="N", help=text)


def llm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A Hugging Face config.json, its folder, or hf:ORG/NAME."
        ),
    ],
    hw: Annotated[
        list[str],
        typer.Option(
            "--hw",
            metavar="HW",
            help="A chip, a system such as t3k, or an Apple device. Repeatable with --search.",
        ),
    ],
    prompt: Annotated[int | None, _count("The tokens of each prompt. By default 1,024.")] = None,
    output: Annotated[int | None, _count("The tokens of each answer. By default 256.")] = None,
    batch: Annotated[int | None, _count("The requests that arrive together. By default 1.")] = None,
    tp: Annotated[int | None, _count("Tensor parallelism. By default all of a system.")] = None,
    pp: Annotated[int | None, _count("The stages of a pipeline.")] = None,
    ep: Annotated[int | None, _count("The chips that the experts are dealt out over.")] = None,
    overrides: options.Overrides = None,
    advice: Annotated[bool, typer.Option(help="Simulate the changes that might help.")] = True,
    search: Annotated[
        bool, typer.Option("--search", help="Rank the splits, batches and precisions not given.")
    ] = False,
    max_chips: Annotated[int | None, _count("The most chips to search. By default 8.")] = None,
    max_ttft_ms: Annotated[
        float | None, typer.Option(metavar="T", help="Search within this time to the first token.")
    ] = None,
    max_token_ms: Annotated[
        float | None, typer.Option(metavar="T", help="Search within this time for each token.")
    ] = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Size a language model from its config: tokens a second, memory, and how many chips.

    Queueing and speculative decoding are not modelled.

    \b
    Example: placesim llm plans/llama-3.1-8b.config.json --hw t3k --batch 32
    Example: placesim llm hf:Qwen/Qwen3-32B --hw tt-p150 --hw ascend --search
    """
    from placesim.report.llm import page, search_page

    given: dict[str, Any] = {"prompt": prompt, "output": output, "tp": tp, "pp": pp, "ep": ep}
    given["overrides"] = options.parse_values("--set", overrides)
    limits: dict[str, Any] = {
        "max_chips": max_chips,
        "max_ttft_ms": max_ttft_ms,
        "max_token_ms": max_token_ms,
    }
    if search:
        options.check_plot(plot)
        found = placesim.search_llm(model, hw, batch=batch, progress=True, **given, **limits)
        save_plot("throughput", found, plot, 4.6)
        show(found.to_dict() if as_json else Group(search_page(found), *layout.wrote(plot)))
        return
    if of_search := [key for key, value in (*limits.items(), ("plot", plot)) if value is not None]:
        raise PlacesimError(f"--{of_search[0].replace('_', '-')} needs --search")
    if len(hw) > 1 and not _is_override(hw):
        raise PlacesimError("several --hw need --search")
    sizing = placesim.llm(
        model, hw[-1], batch=1 if batch is None else batch, advise=advice, **given
    )
    show(sizing.to_dict() if as_json else page(sizing))


def _is_override(names: list[str]) -> bool:
    """Return whether the last name is a system of the chip before it, as advice writes one."""
    from placesim.config.llm import Chips

    *others, last = (Chips.of(name, {}) for name in names)
    return last.limit is not None and all(each.chip == last.chip for each in others)
