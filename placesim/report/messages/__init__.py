"""The words for every diagnostic's code. The code 'apple.x' is entry 'x' of apple.py's table."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from placesim.ir.diagnostics import Diagnostic, Message


def word(diagnostic: Diagnostic) -> str:
    """Return a diagnostic as text. Diagnostics among its arguments are worded first."""
    code, _, given, ops = diagnostic
    args = {key: _word_argument(value) for key, value in given.items()}
    if ops:
        args["ops"] = ops
    topic, _, name = code.rpartition(".")
    message: Message = import_module(f"{__name__}.{topic or 'pipeline'}").MESSAGES[name]
    return message.format(**args) if isinstance(message, str) else message(**args)


def word_all(diagnostics: Iterable[Diagnostic], severity: str) -> tuple[str, ...]:
    """Return the text of each note, or of each warning."""
    return tuple(word(each) for each in diagnostics if each.severity == severity)


def _word_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_word_argument(each) for each in value]
    return word(value) if isinstance(value, Diagnostic) else value
