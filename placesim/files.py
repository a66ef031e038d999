"""The input layer that every reader shares, and a write that cannot leave half a file."""

import codecs
import gzip
import io
import os
import shutil
import sys
import zlib
from pathlib import Path

from placesim.errors import PlacesimError

MAX_FILE_BYTES = 512 * 2**20
STANDARD_STREAM = "-"

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The text of a file, or of standard input for '-': unzipped, decoded, with '\\n' line ends.

    Errors give the cause alone, so that the caller can say which file it was.
    """
    data = _read_bytes(path)
    if data.startswith(_GZIP_MAGIC):
        data = _unzip(data)
    text = _decode(data).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\xa0", " ")  # Text copied from a web page is indented with these.
    if not text.strip():
        raise PlacesimError("the file is empty")
    if "\0" in text:
        raise PlacesimError(
            "this is a binary file, and placesim reads text. For a Core ML model, give the "
            ".mlmodelc folder that `xcrun coremlcompiler compile` makes of it"
        )
    return text


def write_text(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step. On failure an existing file stays as it was.

    '-' is standard output.
    """
    if path == STANDARD_STREAM:
        sys.stdout.write(text)
        return
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device cannot be swapped for a file, and holds nothing to keep.
            Path(path).write_text(text, encoding="utf-8")
        else:
            _replace(Path(path).resolve(), text)
    except OSError as error:
        raise PlacesimError(f"{path}: cannot be written: {_cause(error)}") from None


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but false where that raises, as it does for an overlong name."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    """Like `Path.is_dir`, but false where that raises."""
    return os.path.isdir(path)  # noqa: PTH112


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".placesim-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _read_bytes(path: str | Path) -> bytes:
    try:
        if path == STANDARD_STREAM:
            return _within_limit(sys.stdin.buffer.read(MAX_FILE_BYTES + 1))
        with Path(path).open("rb") as stream:
            return _within_limit(stream.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise PlacesimError(_cause(error)) from None


def _unzip(data: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            return _within_limit(stream.read(MAX_FILE_BYTES + 1))
    except EOFError:
        raise PlacesimError("the gzip data is cut off") from None
    except (OSError, zlib.error) as error:
        raise PlacesimError(f"the gzip data is damaged ({error})") from None


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise PlacesimError(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            try:
                return data.decode(encoding)
            except UnicodeDecodeError as error:
                raise PlacesimError(f"byte {error.start}: not valid {encoding} text") from None
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _cause(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
