"""The devices that each op may have on one chip, and any choice among them as a placement."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from placesim.api.place import device_limits
from placesim.api.place.device_limits import Forbidden
from placesim.errors import PlacesimError
from placesim.ir import Choice, Op
from placesim.lowering.kernels import Reason, Target
from placesim.lowering.placement import (
    OPTIMAL,
    REWRITTEN,
    Placed,
    Placement,
    matching,
    place,
    placer_of,
)
from placesim.pipeline import Run
from placesim.schedule.workload import Assignment
from placesim.targets import runtime_options_of


class Allowed:
    """`usual` is the scenario's run under its default policy. Devices go by index."""

    def __init__(self, usual: Run, family: Target, forbidden: Forbidden) -> None:
        self.usual, self.family, scenario = usual, family, usual.scenario
        self.devices = list(family.profile.devices)
        self.placer = placer_of(
            usual.graph, family, "vendor", scenario.compute_units, scenario._placement_pins
        )
        self.usable = self.placer.usable if scenario.compute_units else tuple(self.devices)
        self.banned: dict[str, set[str]] = {}
        for pattern, texts in forbidden.items():
            flag = f"--forbid {pattern}={','.join(texts)}"
            devices = {
                each for text in texts for each in device_limits.named(text, self.devices, flag)
            }
            for name in matching(usual.graph, pattern, flag="--forbid"):
                self.banned.setdefault(name, set()).update(devices)
        self._check_pins()
        self._timed = usual.pinned_ops
        self.options = [self._options(op) for op in usual.graph.ops]
        self._placed: dict[tuple[int, int], Placed] = {}

    def starts(self) -> Iterator[Assignment]:
        """What each built-in policy would do, as far as it is allowed. The usual one is first."""
        yield self._nearest(self.usual.placement)
        scenario, graph = self.usual.scenario, self.usual.graph
        levers = runtime_options_of(self.family).levers(graph, self.usual.placement.usable)
        others = (
            []
            if scenario.compute_units
            else [each.settings.get("compute_units") for each in levers]
        )
        asked = [
            (policy, scenario.compute_units) for policy in ("recorded", "vendor", *self.usable)
        ]
        for policy, units in (*asked, *(("vendor", each) for each in others if each)):
            with suppress(PlacesimError):  # The policy does not apply, or clashes with a pin.
                yield self._nearest(
                    place(graph, self.family, policy, units, scenario._placement_pins)
                )

    def placement(self, assignment: Assignment) -> Placement:
        """With the reason for each op's device."""
        ops = self.usual.graph.ops
        for key in (each for each in enumerate(assignment) if each not in self._placed):
            self._placed[key] = self._explained(ops[key[0]], self.devices[key[1]])
        placed = {
            op.name: self._placed[key] for op, key in zip(ops, enumerate(assignment), strict=True)
        }
        return replace(self.usual.placement, policy=OPTIMAL, ops=placed, usable=self.usable)

    def _check_pins(self) -> None:
        graph, pinned = self.usual.graph, self.placer.pinned
        for pattern, text in self.usual.scenario._placement_pins.items():
            names = set(matching(graph, pattern))
            if text != REWRITTEN and text in self.devices and not names & pinned.keys():
                op = next(op for op in graph.ops if op.name in names)
                why = self.placer.refusal(op, text) or Reason("")
                raise PlacesimError(
                    f"--pin {pattern}={text}: '{op.name}' cannot run there: {why.reason}"
                )

    def _options(self, op: Op) -> list[int]:
        if op.name in self.placer.pinned:
            able = [self.placer.pinned[op.name].choice.device]
        elif op.name in self._timed:  # Its pinned time holds for one device.
            able = [self.usual.placement.ops[op.name].choice.device]
        else:
            able = [each for each in self.usable if not self.placer.refusal(op, each)]
        able = able or [self.placer.fallback]
        if not (left := [each for each in able if each not in self.banned.get(op.name, ())]):
            raise PlacesimError(
                f"no placement is feasible: op '{op.name}' can run only on the "
                f"{' or '.join(able)}, which --forbid rules out"
            )
        return [self.devices.index(each) for each in left]

    def _nearest(self, placement: Placement) -> Assignment:
        devices = (self.devices.index(each.choice.device) for each in placement.ops.values())
        return [d if d in able else able[0] for d, able in zip(devices, self.options, strict=True)]

    def _explained(self, op: Op, device: str) -> Placed:
        if op.name in self.placer.pinned:
            return self.placer.pinned[op.name]
        kept, target = self.usual.placement.ops[op.name].choice, self.placer.target
        choice = kept if kept.device == device else Choice(device=device)
        if device in self.placer.home:
            return Placed(choice, Reason("chosen by the search"))
        if self.banned.get(op.name, set()).intersection(self.placer.home):
            return Placed(choice, Reason(f"kept off the {target} by --forbid"), "pinned")
        if all(whys := [self.placer.refusal(op, each) for each in self.placer.home]) and whys[0]:
            return Placed(
                choice, replace(whys[0], reason=f"unsupported: {whys[0].reason}"), "unsupported"
            )
        reason = f"supported but not chosen: the search finds the {device} better here"
        return Placed(choice, Reason(reason), "not_chosen")
