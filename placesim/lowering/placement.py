"""Policies and pins: a device for every op, with the reason."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby

from placesim.errors import PlacesimError, located, unknown_name
from placesim.formatting import pluralise
from placesim.ir import Choice, Graph, Op
from placesim.ir.op import form_of
from placesim.lowering.kernels import Reason, Target
from placesim.lowering.search_space import TunableTarget
from placesim.names import match_name

_GLOB = re.compile(r"[*?[]")
OPTIMAL = "optimal"
REWRITTEN = "rewritten"
"""The pin of ops that stand for others, of the same work, that the target supports."""


@dataclass(frozen=True, slots=True)
class Placed:
    """Where one op runs."""

    choice: Choice
    why: Reason
    cause: str | None = None
    """Why it is off the target: 'unsupported', 'not_chosen' or 'pinned'. None if it is on it."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where every op runs, by name and in the graph's order."""

    policy: str
    target: str
    ops: Mapping[str, Placed]
    warnings: tuple[str, ...]
    usable: tuple[str, ...] = ()
    """The devices that the runtime was allowed."""

    @property
    def choices(self) -> dict[str, Choice]:
        """By op."""
        return {name: placed.choice for name, placed in self.ops.items()}


@lru_cache
def _on_target(device: str, reason: str) -> Placed:
    return Placed(Choice(device=device), Reason(reason))


def place(
    graph: Graph,
    family: Target,
    policy: str | None,
    compute_units: str | None,
    pins: Mapping[str, str],
) -> Placement:
    """Apply a policy, then pins. Any records and choices in the graph must be this family's."""
    return placer_of(graph, family, policy, compute_units, pins).placement()


def placer_of(
    graph: Graph,
    family: Target,
    policy: str | None,
    compute_units: str | None,
    pins: Mapping[str, str],
) -> "Placer":
    """All that `place` knows before it decides."""
    placer = Placer(graph, family, policy, compute_units)
    placer.rewritten.update(matching(graph, *(each for each in pins if pins[each] == REWRITTEN)))
    if policy is None and graph.choices:
        placer.pin({**graph.choices.ops, **graph.choices.added_ops}, "the plan's saved choice")
    for pattern, text in pins.items():
        if text != REWRITTEN:
            placer.pin(pinned(graph, family, pattern, text), f"--pin {pattern}={text}")
    return placer


def pinned(graph: Graph, family: Target, pattern: str, text: str) -> dict[str, Choice]:
    """The choice of each op that a pin matches: a device, or a layout and a tiling."""
    names, text = matching(graph, pattern), match_name(text, family.profile.devices)
    if text in family.profile.devices or not isinstance(family, TunableTarget):
        return dict.fromkeys(names, Choice(device=text))
    with located(f"--pin {pattern}={text}"):
        return dict.fromkeys(names, family.choice_of(text))


def matching(graph: Graph, *patterns: str, flag: str = "--pin") -> list[str]:
    """The names of the ops that any of some pins is for. Each pin must be for some."""
    wanted, globs = set(patterns), [each for each in patterns if _GLOB.search(each)]
    found, used = [], set[str]()
    for op in graph.ops if patterns else ():
        names = (op.name, op.label or op.name, op.type, op.operator, op.kind, op.module or op.name)
        hits = wanted.intersection(names)
        hits.update(each for each in globs if any(fnmatchcase(name, each) for name in names))
        if hits:
            found.append(op.name)
            used |= hits
    if idle := [each for each in patterns if each not in used]:
        raise PlacesimError(f"{flag} {idle[0]}: no op has such a name, type, kind or module")
    return found


class Placer:
    """One policy on one graph, with the ops that are pinned."""

    def __init__(
        self, graph: Graph, family: Target, policy: str | None, compute_units: str | None
    ) -> None:
        self.graph, self.family, self.compute_units = graph, family, compute_units
        self.fallback = family.profile.runtime.fallback
        self.asked = set(graph.recording.devices if graph.recording else ())
        self.usable = family.usable_devices(compute_units)
        if self.asked and compute_units is None:
            known = (*self.asked, self.fallback)
            self.usable = tuple(device for device in family.profile.devices if device in known)
        recorded = any(op.recorded for op in graph.ops)
        if policy is None:
            as_recorded = compute_units is None or self.asked == set(self.usable)
            policy = "recorded" if recorded and as_recorded else "vendor"
        policies = ["recorded", "vendor", *family.profile.devices]
        if (policy := match_name(policy, policies)) not in policies:
            raise unknown_name("policy", policy, [*policies, OPTIMAL])
        if policy == "recorded" and not recorded:
            raise PlacesimError("--policy recorded: the file does not say where ops ran here")
        self.policy = policy
        self.target = self.usable[0]
        if policy in family.profile.devices:
            self.target = self._allowed(policy, f"--policy {policy}")
        self.home = family.profile.runtime.with_partners(self.target)
        self.pinned: dict[str, Placed] = {}
        self.rewritten: set[str] = set()
        self.warnings: list[str] = []
        self._able_by_form: dict[Hashable, list[str]] = {}

    def pin(self, choices: Mapping[str, Choice], source: str) -> None:
        refused = []
        for op in self.graph.ops:
            if choice := choices.get(op.name):
                choice = self._on_its_unit(op, choice)
                if why := self.refusal(op, self._allowed(choice.device, source)):
                    refused.append(why.reason)
                else:
                    cause = None if choice.device in self.home else "pinned"
                    self.pinned[op.name] = Placed(choice, Reason(f"pinned by {source}"), cause)
        if refused:
            self.warnings.append(
                f"Ignored {source} for {pluralise(len(refused), 'op')}: {refused[0]}."
            )

    def placement(self) -> Placement:
        ops = self.graph.ops
        candidates = [self._candidates(op) for op in ops]
        devices = [options[0] for options in candidates]
        if any(len(options) > 1 for options in candidates):
            if not self.graph.has_shapes:
                raise PlacesimError(
                    f"placing ops anew needs their shapes. {self.graph.shapes_from}"
                )
            devices = self.family.vendor_placement(self.graph, candidates)
        placed = {op.name: each for op, each in zip(ops, self._explained(devices), strict=True)}
        warnings = (*self.warnings, *self._doubts(devices))
        return Placement(self.policy, self.target, placed, warnings, self.usable)

    def _on_its_unit(self, op: Op, choice: Choice) -> Choice:
        """A layout or a tiling is meant for whichever of the accelerator's devices takes the op."""
        if not choice.is_tuned:
            return choice
        units = self.family.profile.runtime.with_partners(choice.device)
        able = (each for each in units if len(units) > 1 and not self.refusal(op, each))
        return replace(choice, device=next(able, choice.device))

    def _allowed(self, device: str, source: str) -> str:
        if device not in self.family.profile.devices:
            raise PlacesimError(
                f"{source}: {unknown_name('device', device, self.family.profile.devices)}"
            )
        if self.compute_units is not None and device not in self.usable:
            raise PlacesimError(
                f"{source} needs the {device}, which --compute-units {self.compute_units} rules out"
            )
        return device

    def refusal(self, op: Op, device: str) -> Reason | None:
        """What the vendor's tool recorded outranks the profile's rules."""
        record = op.recorded
        # Of an accelerator's devices, the first multiplies matrices and the last does the rest.
        if op.name in self.rewritten and device == self.home[0 if op.dims else -1]:
            return None
        if record and device == record.device:
            return None
        if record and record.supported is not None and device in self.asked:
            return None if device in record.supported else self.family.recorded_refusal(op, device)
        return self.family.refusal(op, device)

    def _candidates(self, op: Op) -> Sequence[str]:
        if op.name in self.pinned:
            return [self.pinned[op.name].choice.device]
        # A rewrite may win its neighbours over too, so all off the target are weighed anew.
        is_open = self.rewritten and op.recorded and op.recorded.device not in self.home
        if op.recorded and self.policy == "recorded" and not is_open:
            return [self._allowed(op.recorded.device, "the recorded placement")]
        if self.policy == self.target and len(self.home) == 1:
            return [self.fallback if self.refusal(op, self.target) else self.target]
        # Without shapes, the best guess at what the vendor would do is what it did.
        if op.recorded and not self.graph.has_shapes and self.asked <= set(self.usable):
            return [self._allowed(op.recorded.device, "the recorded placement")]
        able = self._able(op)
        # A planner weighs an op against its neighbours, and in a bag it has none.
        return able[:1] if self.graph.structure == "bag" else able

    def _able(self, op: Op) -> list[str]:
        key = op.name if op.recorded or op.name in self.rewritten else form_of(op)
        if (able := self._able_by_form.get(key)) is None:
            able = [each for each in self.usable if not self.refusal(op, each)] or [self.fallback]
            self._able_by_form[key] = able
        return able

    def _explained(self, devices: Sequence[str]) -> Iterator[Placed]:
        settled = [
            self._settled(op, each) for op, each in zip(self.graph.ops, devices, strict=True)
        ]
        for _, group in groupby(enumerate(settled), key=lambda pair: pair[1] is None):
            indices, placed = zip(*group, strict=True)
            if placed[0] is not None:
                yield from placed
                continue
            run = range(indices[0], indices[-1] + 1)
            why = self.family.not_chosen(self.graph, devices, run, self.target)
            why = replace(why, reason=f"supported but not chosen: {why.reason}")
            yield from (Placed(Choice(device=devices[at]), why, "not_chosen") for at in run)

    def _settled(self, op: Op, device: str) -> Placed | None:
        """An op's reason, unless it takes its neighbours to explain."""
        if op.name in self.pinned:
            return self.pinned[op.name]
        if device not in self.home:
            if not (why := self.refusal(op, self.target)):
                return None
            why = replace(why, reason=f"unsupported: {why.reason}")
            return Placed(Choice(device=device), why, "unsupported")
        is_as_recorded = op.recorded and op.recorded.device == device
        if op.name in self.rewritten:
            reason = "as if rewritten into supported ops that do the same work"
        elif self.policy == device:
            reason = f"asked for with --policy {device}"
        elif is_as_recorded and (self.policy == "recorded" or not self.graph.has_shapes):
            reason = "recorded in the file"
        elif not self.family.profile.estimator:
            reason = "supported"
        elif self.graph.structure == "bag":
            reason = "supported, and with no neighbours to weigh it against"
        else:
            reason = "on the vendor planner's cheapest path"
        if len(self.usable) == 1 and self.policy == "vendor":
            reason = "the only device allowed"
        return _on_target(device, reason)

    def _doubts(self, devices: Sequence[str]) -> Iterator[str]:
        doubted = [
            why.reason
            for op, device in zip(self.graph.ops, devices, strict=True)
            if op.recorded and op.kind != "unknown" and op.name not in self.rewritten
            if (why := self.family.refusal(op, device))
        ]
        if doubted:
            yield (
                f"The file allows {pluralise(len(doubted), 'op')} where "
                f"the rules of {self.family.profile.name} would not ({doubted[0]}). The file is "
                "followed."
            )
        widened = self.asked and self.asked < set(self.usable)
        if widened and self.policy == "vendor" and not self.graph.has_shapes:
            yield (
                f"The plan was made without the {min(set(self.usable) - self.asked)}, and "
                "weighing it needs shapes (--graph). The recorded placement is kept."
            )
