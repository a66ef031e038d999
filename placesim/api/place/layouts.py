"""Layouts and tilings in a plan for a system. Each holds on the member that has its op."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from placesim.config.setup import Setup
from placesim.hardware.system import System
from placesim.ir import Choice, Choices
from placesim.pipeline import Run
from placesim.results.multi_device_run import SystemRun

Layouts = Mapping[str, Mapping[str, Choice]]
"""By member and then by op, the choices of the chip's own runtime."""


def read_layouts(choices: Choices, system: System, setups: Mapping[str, Setup]) -> Layouts:
    """Return the layouts and tilings among a plan's choices for the devices of a system."""
    layouts, member_of = defaultdict[str, dict[str, Choice]](dict), system.devices
    for name, choice in {**choices.ops, **choices.added_ops}.items():
        if choice.is_tuned and (member := member_of.get(choice.device)):
            accelerator = setups[member].profile.runtime.accelerator
            layouts[member][name] = replace(choice, device=accelerator)
    return dict(layouts)


def find_devices(run: SystemRun, chip: Run) -> dict[str, str]:
    """Return the device of each of the user's ops, and of each that a chip's converter adds."""
    devices = {name: choice.device for name, choice in run.placement.choices.items()}
    first = next(iter(devices.values()))
    return {op.name: devices.get(op.owner, first) for op in chip.graph.ops} | devices


def list_choices(run: SystemRun) -> dict[str, Choice]:
    """Return each op's device, with any layout and tiling that it has on that device's chip."""
    choices, member_of = dict(run.placement.choices), run.system.devices
    for member, chip in run.members.items():
        if saved := chip.sized.choices:
            devices = find_devices(run, chip)
            for name, choice in {**saved.ops, **saved.added_ops}.items():
                if name in devices and member_of[devices[name]] == member:
                    choices[name] = replace(choice, device=devices[name])
    return choices
