"""The figures of one workload on one deployment."""

from collections.abc import Iterable, Iterator
from typing import Any

from placesim.api.llm.deployment import Deployment, Phase, Workload
from placesim.api.llm.sampled_steps import SampledStep
from placesim.formatting import format_bytes
from placesim.hardware.schema import Uncertainty
from placesim.lowering.llm_stack import COMMUNICATION
from placesim.memory.plans import Failure
from placesim.results.llm import LlmFigures, LlmMemory, TimePart

MEMORY_ERROR = "out of memory"


class Answer:
    """The times and the memory of a workload, from which results are made."""

    def __init__(self, deployment: Deployment, work: Workload) -> None:
        self.deployment, self.work = deployment, work
        self.decode = deployment.time_decode(work)
        self.first = deployment.time_prefill(work._replace(batch=1))
        self.prefill = deployment.time_prefill(work)
        self.memory = deployment.account_memory(work)
        phases = (self.decode, self.first, self.prefill)
        self.samples = list(dict.fromkeys(each for phase in phases for each in phase.samples))
        self.failures = tuple(self._list_failures())
        self.uncounted = tuple(dict.fromkeys(gap for s in self.samples for gap in s.run.uncounted))

    @property
    def total_ms(self) -> float:
        """The time until the last token of every request."""
        return self.prefill.time_ms + (self.work.output - 1) * self.decode.time_ms

    @property
    def fits(self) -> bool | None:
        """Whether every limit is met, or None if one of them could not be checked."""
        verdicts = {each.run.fits for each in self.samples}
        return False if self.failures or False in verdicts else None if None in verdicts else True

    @property
    def basis(self) -> str:
        """What the kernels' times of a decode step mostly rest on."""
        return self.decode.samples[0].run.estimate.basis

    def list_figures(self) -> dict[str, Any]:
        """Return the fields of `LlmFigures`."""
        deployment, work, token_ms = self.deployment, self.work, self.decode.time_ms
        split, tokens_per_s = deployment.split, work.batch * 1e3 / token_ms
        figures = LlmFigures(
            hardware=deployment.hardware,
            stack=deployment.stack.name,
            precision=deployment.precision,
            chips=split.chips,
            tp=split.tp,
            pp=split.pp,
            ep=split.ep,
            batch=work.batch,
            ttft_ms=self.first.time_ms,
            ttft_interval_ms=self._find_interval_ms("prefill", self.first),
            prefill_ms=self.prefill.time_ms,
            token_ms=token_ms,
            token_interval_ms=self._find_interval_ms("decode", self.decode),
            total_ms=self.total_ms,
            tokens_per_s_per_user=1e3 / token_ms,
            tokens_per_s=tokens_per_s,
            tokens_per_s_per_chip=tokens_per_s / split.chips,
            communication_pct=100 * self.decode.parts_ms.get(COMMUNICATION, 0.0) / token_ms,
            basis=self.basis,
            fits=self.fits,
            complete=not self.uncounted,
            memory=self.memory,
            max_batch=deployment.find_max_batch(work),
            max_context=deployment.find_max_context(work),
        )
        return {name: getattr(figures, name) for name in figures.__dataclass_fields__}

    def list_parts(self) -> tuple[TimePart, ...]:
        """Return where the time of a token and of the first token goes, largest part first."""
        decode, first = self.decode.parts_ms, self.first.parts_ms
        names = sorted({*decode, *first}, key=lambda name: (-decode.get(name, 0.0), name))
        parts = (TimePart(name, decode.get(name, 0.0), first.get(name, 0.0)) for name in names)
        return tuple(each for each in parts if each.token_ms or each.ttft_ms)

    def _find_interval_ms(self, name: str, phase: Phase) -> tuple[float, float] | None:
        if self.uncounted:
            return None
        factors = self.deployment.stack.find_interval(name, self.work.context)
        factors = factors or _find_kernel_interval(phase.samples)
        return factors.low * phase.time_ms, factors.high * phase.time_ms

    def _list_failures(self) -> Iterator[Failure]:
        level, is_full = self.deployment.main_memory.level, self.memory.free_bytes < 0
        if is_full:
            yield _describe_overflow(self.memory, level)
        yield from self.deployment.check_limits(self.work)
        found = (
            each for sample in self.samples for each in sample.run.compiled.memory_plan.failures
        )
        distinct = {(each.error, each.memory): each for each in found}.values()
        yield from (each for each in distinct if not (is_full and each.memory == level))


def _find_kernel_interval(samples: Iterable[SampledStep]) -> Uncertainty:
    """Return the widest interval of some samples' runs, as factors of their times."""
    runs = [(each.run.interval_ms, each.run.schedule.latency_ms) for each in samples]
    factors = [(ends[0] / time_ms, ends[1] / time_ms) for ends, time_ms in runs if ends]
    return Uncertainty(
        low=min(1.0, *(low for low, _ in factors)), high=max(1.0, *(high for _, high in factors))
    )


def _describe_overflow(memory: LlmMemory, level: str) -> Failure:
    available_bytes = memory.capacity_bytes - memory.reserved_bytes
    needed_bytes = available_bytes - memory.free_bytes
    what = (
        "its weights alone" if memory.weights_bytes > available_bytes else "its weights and cache"
    )
    return Failure(
        op="",
        memory=level,
        error=MEMORY_ERROR,
        needed_bytes=needed_bytes,
        available_bytes=available_bytes,
        message=f"The model needs {format_bytes(needed_bytes)} on a chip that can give it "
        f"{format_bytes(available_bytes)}, as {what} are too large",
    )
