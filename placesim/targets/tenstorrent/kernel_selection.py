"""A job, its inputs as they are, and a pick, to the kernels that TT-NN runs."""

from collections.abc import Sequence

from placesim.targets.tenstorrent import (
    conv_selection,
    knobs,
    matmul_selection,
    single_kernels,
    streaming,
)
from placesim.targets.tenstorrent.knobs import Pick
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sequence import Recipe
from placesim.targets.tenstorrent.signatures import FREE, RECORDED, TRACED, Job
from placesim.targets.tenstorrent.storage import DRAM, SYSTEM, Place, Stored

SHARDING_KINDS = ("elementwise", "activation", "transcendental", "cast")
"""Those that work on shards where they lie, beside products and pools."""
_NAMES = {
    "elementwise": "binary",
    "activation": "unary",
    "transcendental": "unary",
    "cast": "typecast",
}


def arrange(chip: Chip, job: Job, inputs: Sequence[Stored], pick: Pick) -> Recipe:
    """The recipe. A pick that TT-NN would refuse raises."""
    recipe = Recipe(chip, list(inputs), len(inputs), asked=pick, is_conv=job.kind == "conv")
    slots = [recipe.turn(at, operand.turns) for at, operand in enumerate(job.inputs)]
    wanted = [each.at(pick.place, chip) if pick.place else each for each in job.outputs]
    if job.host_work:
        made, wanted = _on_host(recipe, job, slots), list(job.outputs)
    elif only_renames(job):
        made = [_renamed(recipe, job, _as_recorded(recipe, job, slots)[0], wanted[0])]
        if job.mode == FREE and not pick.place and not job.turns:
            wanted = [recipe.slots[made[0]]]
    else:
        made = _on_device(recipe, job, _as_recorded(recipe, job, slots), wanted, pick)
    if (job.mode != TRACED or pick.lays_out) and job.kind != "update":
        made = [recipe.convert(slot, each) for slot, each in zip(made, wanted, strict=True)]
    recipe.is_inserting = True
    recipe.results = (*(recipe.turn(slot, job.turns) for slot in made[:1]), *made[1:])
    if not recipe.pick.is_set and made:
        recipe.pick = Pick(recipe.slots[made[0]].place, fidelity=pick.fidelity)
    return recipe


def is_product(job: Job) -> bool:
    """Whether TT-NN runs it as a matmul."""
    if len(job.inputs) < 2 or not (job.dims and job.dims.macs):
        return False
    is_pointwise = bool(job.window and job.window.is_pointwise) and job.mode != TRACED
    return job.kind == "matmul" or is_pointwise


def only_renames(job: Job) -> bool:
    """Whether all its work is to bring one tensor into another shape or layout."""
    is_one_to_one = bool(job.inputs) and len(job.outputs) == 1 and job.mode != TRACED
    return is_one_to_one and (job.is_free or job.operator == "relayout" or job.kind == "view")


def _as_recorded(recipe: Recipe, job: Job, slots: list[int]) -> list[int]:
    """A call that keeps its file's config needs its inputs as the file has them."""
    if job.mode != RECORDED or recipe.asked.lays_out or job.operator == "relayout":
        return slots
    return [recipe.convert(slot, each.home) for slot, each in zip(slots, job.inputs, strict=True)]


def _on_host(recipe: Recipe, job: Job, slots: list[int]) -> list[int]:
    assert job.host_work
    reads = [
        recipe.convert(slot, recipe.slots[slot].at(Place(SYSTEM), recipe.chip).in_rows())
        for slot in map(recipe.interleave, slots)
    ]
    recipe.is_inserting = False
    recipe.add(job.operator, job.host_work, tuple(reads), *job.outputs)
    return list(recipe.calls[-1].writes)


def _renamed(recipe: Recipe, job: Job, slot: int, wanted: Stored) -> int:
    recipe.is_inserting = False
    if job.is_free or job.operator in ("relayout", "broadcast"):
        return recipe.view(slot, wanted.shape)
    return recipe.turn(slot, (("reshape", wanted.shape),))


def _on_device(
    recipe: Recipe, job: Job, slots: list[int], wanted: list[Stored], pick: Pick
) -> list[int]:
    window, has_operands = job.window, len(slots) >= (2 if job.dims else 1) and len(wanted) >= 1
    if has_operands and window and job.mode == TRACED:
        return conv_selection.traced(recipe, job, window, slots, pick)
    if has_operands and len(wanted) == 1:
        if is_product(job):
            return [matmul_selection.arrange(recipe, job, slots, wanted[0], pick)]
        if window:
            return [conv_selection.arrange(recipe, job, window, slots, wanted[0], pick)]
    return _streamed(recipe, job, slots, wanted, pick)


def _streamed(
    recipe: Recipe, job: Job, slots: list[int], wanted: list[Stored], pick: Pick
) -> list[int]:
    chip, outputs = recipe.chip, wanted
    if job.mode == FREE or (pick.place and job.mode == RECORDED):
        slots, outputs = _made_legal(recipe, job, slots, wanted)
    recipe.is_inserting = False
    inputs = [recipe.slots[slot] for slot in slots]
    fidelity = pick.fidelity or knobs.fidelity_of(job.setting("math_fidelity"))
    work = single_kernels.load(chip, job, inputs, outputs, fidelity or chip.matmul_fidelity)
    name = str(job.setting("kernel_name") or _NAMES.get(job.kind, job.operator))
    name = "unary" if name == "binary" and len(inputs) == 1 else name
    buffer_bytes = streaming.buffer_bytes([*inputs, *outputs])
    if job.kind == "update" and slots:
        recipe.add(name, work, tuple(slots), buffer_bytes=buffer_bytes)
        return [recipe.view(slots[0], each.shape) for each in outputs]
    recipe.add(name, work, tuple(slots), *outputs, buffer_bytes=buffer_bytes)
    return list(recipe.calls[-1].writes)


def _made_legal(
    recipe: Recipe, job: Job, slots: list[int], wanted: list[Stored]
) -> tuple[list[int], list[Stored]]:
    """Elementwise kernels run in one sharding, and all others on interleaved tiles."""
    chip, place = recipe.chip, None
    alike = [slot for slot in slots if wanted and recipe.slots[slot].shape == wanted[0].shape]
    if job.kind in SHARDING_KINDS and alike:
        candidates = (wanted[0], *(recipe.slots[slot] for slot in alike))
        place = next((each.place for each in candidates if each.is_local), None)
    legal = {}
    for slot in dict.fromkeys(slots):
        is_table = job.kind == "gather" and slot == slots[0] and not recipe.slots[slot].tiled
        tiled = slot if is_table and recipe.slots[slot].memory == DRAM else recipe.tilize(slot)
        has_shards = any(recipe.slots[each].place == place for each in alike)
        if (
            place
            and slot in alike
            and (recipe.slots[tiled].is_local or (slot == alike[0] and not has_shards))
        ):
            legal[slot] = recipe.place(tiled, place)
        else:
            legal[slot] = recipe.interleave(tiled)
    outputs = [
        each.at(place or (Place() if each.is_sharded else each.place), chip)._replace(tiled=True)
        for each in wanted
    ]
    if job.kind == "gather" and slots and not recipe.slots[legal[slots[0]]].tiled:
        outputs = [each.in_rows() for each in outputs]
    return list(legal.values()), outputs
