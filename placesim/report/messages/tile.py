"""The notes of `tile`."""

from placesim.ir.diagnostics import Message

MESSAGES: dict[str, Message] = {
    "tie": (
        "A choice for one op must be faster by over {tie:.0%}, the model's typical error for an "
        "op. Less is a tie, and the default stays."
    ),
    "within_error": "The whole plan saves less than that error, so time it before you adopt it.",
    "tuned": lambda settings: (
        "The plan is for the model as a person would write it for this chip. To pin its choices in "
        f"simulate, add {' '.join(f'--set {key}={value}' for key, value in settings.items())}. A "
        "saved plan holds that."
    ),
    "unrecorded": "What the file does not record of an op is taken as the runtime's default.",
    "op_table": "With no edges, each op is planned alone and keeps its tensors' layouts.",
    "across_chips": (
        "Each op is laid out as if its chip ran the whole model. Where a tensor goes to another "
        "chip, the copy is counted, but not a change of its layout."
    ),
    "not_tunable": (
        "The runtime of {chip} takes no layouts or tilings from its user, so this is what it is "
        "expected to do by itself."
    ),
}
