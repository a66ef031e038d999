"""The words for every diagnostic's code. A family's codes start with its name and a dot."""

from collections.abc import Callable, Iterable
from importlib import import_module

from placesim.ir.diagnostics import Diagnostic

Message = str | Callable[..., str]
"""A format string or a function. It takes the diagnostic's arguments, and `ops` if it has any."""


def word(diagnostic: Diagnostic) -> str:
    """Return a diagnostic as text. An argument that is a diagnostic itself is worded first."""
    code, _, given, ops = diagnostic
    args = {key: word(v) if isinstance(v, Diagnostic) else v for key, v in given.items()}
    if ops:
        args["ops"] = ops
    topic, _, name = code.rpartition(".")
    message: Message = import_module(f"{__name__}.{topic or 'pipeline'}").MESSAGES[name]
    return message.format(**args) if isinstance(message, str) else message(**args)


def word_all(diagnostics: Iterable[Diagnostic], severity: str) -> tuple[str, ...]:
    """Return the text of each note, or of each warning."""
    return tuple(word(each) for each in diagnostics if each.severity == severity)
