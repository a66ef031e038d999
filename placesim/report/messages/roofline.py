"""The words for the roofline family's diagnostics."""

from placesim.ir.diagnostics import Message

MESSAGES: dict[str, Message] = {
    "converted": lambda old, new: (
        f"{', '.join(old)} is simulated as {new} (rules.converted_float)."
    ),
    "bytes_only": (
        "That changes bytes here, and not the rate of arithmetic. Unpacking is taken as free."
    ),
    "float_weights": "Float weights are held in 16 bits; --set weights=int8 quantises them too.",
}
