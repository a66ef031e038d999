"""`llm`: how fast a language model answers on some chips, and whether it fits."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from placesim import files
from placesim.api.llm.advice import list_advice
from placesim.api.llm.answer import Answer
from placesim.api.llm.deployment import Deployment, Workload
from placesim.config.llm import Chips
from placesim.errors import PlacesimError, located
from placesim.frontends.llm.hub import CONFIG_FILE
from placesim.frontends.llm.steps import MOST_BATCH, check_length
from placesim.gc_paused import gc_paused
from placesim.ir import Graph
from placesim.ir.decoder import Decoder, LlmSource
from placesim.ir.diagnostics import Diagnostic, note
from placesim.loading.reading import load
from placesim.report.messages import word_all
from placesim.results.llm import LlmSizing

_USUAL_PROMPT, _USUAL_OUTPUT = 1024, 256
# The notes of a sample's run that also hold for the whole model.
_KEPT_NOTES = ("fit",)


@gc_paused()
def llm(
    model: str | Path | Graph,
    hw: str | Path,
    *,
    prompt: int | None = None,
    output: int | None = None,
    batch: int = 1,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    advise: bool = False,
) -> LlmSizing:
    """Size a language model on the LLM stack of a chip's vendor.

    Args:
        model: A config.json, its folder, 'hf:ORG/NAME', or the graph that `load` gives for one.
        hw: A chip, which stands for as many as the split needs, or a system of them.
        prompt: The tokens of each prompt: 1,024, or less if the model takes no more.
        output: The tokens that each request generates: 256, or less likewise.
        batch: The requests that arrive together.
        tp: The chips that share each layer. By default all that a system has for a stage.
        pp: The stages of a pipeline.
        ep: The chips that the experts are dealt out over.
        overrides: A precision or values of the profile, as for `simulate`.
        advise: Whether to simulate the changes that might help too, for `advice`.

    Raises:
        PlacesimError: For any bad input.
    """
    source, chips = read_model(model), Chips.of(hw, overrides or {})
    with located(source.decoder.name):
        work = check_workload(source.decoder, batch, prompt, output)
        split = chips.choose_split(tp, pp, ep)
        answer = Answer(Deployment(source.decoder, chips, split, expected=work), work)
    remarks = list(_diagnose(answer))
    return LlmSizing(
        **answer.list_figures(),
        model=source.decoder.name,
        product=answer.deployment.stack.profile.product,
        prompt=work.prompt,
        output=work.output,
        by_part=answer.list_parts(),
        failures=answer.failures,
        uncounted=answer.uncounted,
        advice=tuple(list_advice(answer)) if advise else None,
        notes=tuple(dict.fromkeys((*source.notes, *word_all(remarks, "note")))),
        warnings=tuple(dict.fromkeys(word_all(remarks, "warning"))),
    )


def read_model(model: str | Path | Graph) -> LlmSource:
    """Return the architecture of a config. In a folder, that is read whatever lies beside it."""
    if not isinstance(model, Graph) and files.is_file(config := Path(model) / CONFIG_FILE):
        model = config
    graph = model if isinstance(model, Graph) else load(model)
    if graph.llm is None:
        raise PlacesimError(
            f"{graph.name}: it is no config of a language model. Give a Hugging Face "
            f"{CONFIG_FILE}, its folder, or hf:ORG/NAME. `simulate` takes any other model"
        )
    return graph.llm


def check_workload(
    decoder: Decoder, batch: int, prompt: int | None, output: int | None
) -> Workload:
    """Return the workload, with lengths that the model takes where none is given."""
    for flag, size in (("prompt", prompt), ("output", output), ("batch", batch)):
        if size is not None and (type(size) is not int or size < 1):
            raise PlacesimError(f"--{flag} {size}: it must be a whole number from 1")
    if batch > MOST_BATCH:
        raise PlacesimError(f"--batch {batch}: the limit is {MOST_BATCH:,}")
    most = decoder.max_context
    prompt = prompt or max(min(_USUAL_PROMPT, most // 2, most - (output or 0)), 1)
    output = output or max(min(_USUAL_OUTPUT, most - prompt), 1)
    check_length(decoder, f"a prompt of {prompt:,} with an output of {output:,}", prompt + output)
    return Workload(batch, prompt, output)


def _diagnose(answer: Answer) -> Iterator[Diagnostic]:
    deployment, work = answer.deployment, answer.work
    split, stack, limit = deployment.split, deployment.stack, deployment.chips.limit
    yield from stack.diagnose(work.batch, work.prompt, work.context)
    if limit and limit > split.chips:
        yield note("llm.idle_chips", used=split.chips, chips=limit)
    if split.dp > 1:
        yield note("llm.data_parallel", groups=split.dp, chips=split.tp)
    if (most := stack.rules.most_batch * split.dp * split.pp) and work.batch > most:
        yield note("llm.turns", stack=stack.name, most=stack.rules.most_batch)
    if deployment.decoder.has_experts:
        yield note("llm.experts")
    for sample in answer.samples:
        found = sample.run.diagnostics
        yield from (
            each for each in found if each.severity == "warning" or each.code in _KEPT_NOTES
        )
    yield note("llm.scope")
