"""The devices that each op may have, under its chip's rules and the user's pins and bans."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from placesim.errors import PlacesimError, unknown_name
from placesim.ir import Choice, Graph, Op
from placesim.lowering.placement import OPTIMAL, Placed, Placement, Placer, place
from placesim.lowering.target import Reason, Target
from placesim.names import match_name
from placesim.passes.pins import REWRITTEN, match_ops
from placesim.pipeline import Run
from placesim.schedule.workload import Assignment

Forbidden = Mapping[str, Sequence[str]]
"""The devices that ops must not have, by a pattern of ops."""


def match_devices(text: str, devices: Sequence[str], flag: str) -> set[str]:
    """Return one device, all that a glob matches, or card0, card1 and so on for 'card'."""
    if (text := match_name(text, devices)) in devices:
        return {text}
    found = {n for n in devices if fnmatchcase(n, text) or n.rstrip("0123456789") == text}
    if not found:
        raise PlacesimError(f"{flag}: {unknown_name('device', text, devices)}")
    return found


def match_forbidden(
    graph: Graph, devices: Sequence[str], forbidden: Forbidden
) -> dict[str, set[str]]:
    """Return the devices that `--forbid` rules out, for each op that it names."""
    banned = defaultdict[str, set[str]](set)
    for pattern, texts in forbidden.items():
        flag = f"--forbid {pattern}={','.join(texts)}"
        matched = {device for text in texts for device in match_devices(text, devices, flag)}
        for name in match_ops(graph, pattern, flag="--forbid"):
            banned[name] |= matched
    return dict(banned)


class Constraints:
    """The devices open to each op on one chip, by their positions in the profile.

    `baseline` is the request's run under its default policy.
    """

    def __init__(self, baseline: Run, target: Target, forbidden: Forbidden) -> None:
        self.baseline, self.target, request = baseline, target, baseline.request
        self.devices, graph = list(target.profile.devices), baseline.graph
        self.placer = Placer(graph, target, "vendor", request.compute_units, request.placement_pins)
        self.usable = self.placer.usable if request.compute_units else tuple(self.devices)
        self.banned = match_forbidden(graph, self.devices, forbidden)
        self._check_pins()
        self._timed = baseline.pinned_ops
        self.options = [self._list_options(op) for op in graph.ops]
        self._placed: dict[tuple[int, int], Placed] = {}

    def list_starts(self) -> Iterator[Assignment]:
        """Yield the baseline, then each built-in policy's placement, as far as each is allowed."""
        request, graph = self.baseline.request, self.baseline.graph
        yield self._project(self.baseline.placement)
        asked = [(policy, request.compute_units) for policy in ("recorded", "vendor", *self.usable)]
        if not request.compute_units:
            levers = self.target.options.levers(graph, self.baseline.placement.usable)
            others = (lever.settings.get("compute_units") for lever in levers)
            asked += [("vendor", units) for units in others if units]
        for policy, units in asked:
            with suppress(PlacesimError):  # The policy does not apply, or clashes with a pin.
                yield self._project(
                    place(graph, self.target, policy, units, request.placement_pins)
                )

    def to_placement(self, assignment: Assignment) -> Placement:
        """Return an assignment as a placement, with the reason for each op's device."""
        ops, placed = self.baseline.graph.ops, {}
        for op, key in zip(ops, enumerate(assignment), strict=True):
            if key not in self._placed:
                self._placed[key] = self._explain(op, self.devices[key[1]])
            placed[op.name] = self._placed[key]
        return replace(
            self.baseline.placement,
            policy=OPTIMAL,
            usable=self.usable,
            choices={name: each.choice for name, each in placed.items()},
            explain=placed.copy,
        )

    def _check_pins(self) -> None:
        graph, pinned = self.baseline.graph, self.placer.pinned
        for pattern, text in self.baseline.request.placement_pins.items():
            names = set(match_ops(graph, pattern))
            if text != REWRITTEN and text in self.devices and not names & pinned.keys():
                op = next(op for op in graph.ops if op.name in names)
                why = self.placer.refusal(op, text) or Reason("")
                raise PlacesimError(
                    f"--pin {pattern}={text}: '{op.name}' cannot run there: {why.reason}"
                )

    def _list_options(self, op: Op) -> list[int]:
        if op.name in self.placer.pinned:
            able = [self.placer.pinned[op.name].choice.device]
        elif op.name in self._timed:  # Its pinned time holds for one device.
            able = [self.baseline.placement.choices[op.name].device]
        else:
            able = [each for each in self.usable if not self.placer.refusal(op, each)]
        able = able or [self.placer.fallback]
        if not (left := [each for each in able if each not in self.banned.get(op.name, ())]):
            raise PlacesimError(
                f"no placement is feasible: op '{op.name}' can run only on the "
                f"{' or '.join(able)}, which --forbid rules out"
            )
        return [self.devices.index(each) for each in left]

    def _project(self, placement: Placement) -> Assignment:
        """Return a placement's devices, with an op's first option where its own is ruled out."""
        devices = (self.devices.index(each.device) for each in placement.choices.values())
        return [d if d in able else able[0] for d, able in zip(devices, self.options, strict=True)]

    def _explain(self, op: Op, device: str) -> Placed:
        if op.name in self.placer.pinned:
            return self.placer.pinned[op.name]
        kept, home = self.baseline.placement.choices[op.name], self.placer.home
        choice = kept if kept.device == device else Choice(device=device)
        if device in home:
            return Placed(choice, Reason("chosen by the search"))
        if self.banned.get(op.name, set()).intersection(home):
            return Placed(
                choice, Reason(f"kept off the {self.placer.target} by --forbid"), "pinned"
            )
        if all(whys := [self.placer.refusal(op, each) for each in home]) and whys[0]:
            why = replace(whys[0], reason=f"unsupported: {whys[0].reason}")
            return Placed(choice, why, "unsupported")
        reason = f"supported but not chosen: the search finds the {device} better here"
        return Placed(choice, Reason(reason), "not_chosen")
