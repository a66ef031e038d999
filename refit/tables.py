"""Regenerate the tables of docs/accuracy.md, each between its two marks.

Usage: python -m refit.tables [cpu] [apple] [tenstorrent] [ascend]
"""

import re
from collections.abc import Sequence

from placesim import files
from placesim.formatting import format_ratio
from refit import (
    FAMILIES,
    ROOT,
    apple_accuracy,
    ascend_accuracy,
    experiments,
    llm_apple,
    llm_ascend,
    llm_tenstorrent,
    markdown,
    run_for_families,
    tenstorrent_accuracy,
)

PAGE = ROOT / "docs" / "accuracy.md"
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def tabulate_cpu() -> dict[str, str]:
    """Return the CPU's Markdown tables, by the names in their marks."""
    ops, models = experiments.cpu_ops(), experiments.cpu_models()
    summary = {
        "Whole models | All of them": models,
        "Ops of real models | All of them": experiments.cpu_model_ops(),
        "Ops of the calibration | Their network": ops,
    }
    kinds = sorted({each.sample.kind for each in ops})
    worst = max(markdown.error(each) for each in models)
    return {
        "cpu-summary": markdown.errors(("What", "Left out of the fit"), summary),
        "cpu-models": markdown.times(("Model",), {each.sample.name: each for each in models})
        + f"\nplacesim's worst error is {format_ratio(worst)}.\n",
        "cpu-ops": markdown.errors(
            ("Kind",), {kind: [each for each in ops if each.sample.kind == kind] for kind in kinds}
        ),
    }


def page(families: Sequence[str] = FAMILIES) -> str:
    """Return the page with some families' tables renewed."""
    makers = {
        "cpu": [tabulate_cpu],
        "apple": [apple_accuracy.tables, llm_apple.tables],
        "tenstorrent": [tenstorrent_accuracy.tables, llm_tenstorrent.tables],
        "ascend": [ascend_accuracy.tables, llm_ascend.tables],
    }
    new: dict[str, str] = {}
    for tabulate in (each for family in families for each in makers[family]):
        new |= tabulate()
    return _MARKED.sub(
        lambda mark: mark[1] + new[mark[2]] + mark[3] if mark[2] in new else mark[0],
        PAGE.read_text(),
    )


if __name__ == "__main__":
    run_for_families(lambda families: files.write_text(PAGE, page(families)))
