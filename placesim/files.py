"""Every read and every write of a user's file.

A write never leaves half a file, and never replaces a file of another kind. Inside
`protect_inputs`, it also never replaces a file that was read.
"""

import gzip
import io
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from placesim import charsets
from placesim.errors import PlacesimError
from placesim.file_kinds import FileKind, identify

MAX_FILE_BYTES = 512 * 2**20
STANDARD_STREAM = "-"
ZIP_MAGIC = b"PK\x03\x04"

_CHUNK_BYTES = 2**22
_GZIP_MAGIC = b"\x1f\x8b"
_ALSO_NEEDED = "this command also needs that file, so write to another"

_FileId = tuple[int, int]
"""A file's device and inode, which all of its names and links share."""


@dataclass(slots=True)
class _Usage:
    """The existing files that one command has read, and those that it means to replace."""

    inputs: set[_FileId] = field(default_factory=set)
    outputs: set[_FileId] = field(default_factory=set)


_usage = ContextVar[_Usage | None]("usage", default=None)


@contextmanager
def protect_inputs() -> Iterator[None]:
    """Refuse to use one file as both an input and an output in this block or decorated function.

    Whichever comes second raises: reading the file, or checking or writing it as an output.
    """
    token = _usage.set(_usage.get() or _Usage())
    try:
        yield
    finally:
        _usage.reset(token)


@contextmanager
def open_input(path: str | Path, *, is_input: bool = True) -> Iterator[BinaryIO]:
    """Open a file, or standard input for '-', as a decompressed and seekable stream.

    Errors give the cause alone, so that the caller can say which file it was. A search through a
    folder passes `is_input=False`, as it may come across the command's own earlier output.
    """
    try:
        with ExitStack() as stack:
            stream: BinaryIO
            if path == STANDARD_STREAM:
                stream = sys.stdin.buffer
            else:
                stream = stack.enter_context(Path(path).open("rb"))
            if is_input:
                _record_input(stream)
            if path == STANDARD_STREAM or not stream.seekable():
                stream = io.BytesIO(_read_within_limit(stream))
            if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
                stream = io.BytesIO(_unzip(read_all(stream)))
            stream = _unzip_lone_table(stream) or stream
            stream.seek(0)
            yield stream
    except OSError as error:
        raise PlacesimError(_cause(error)) from None


def read_all(stream: BinaryIO, limit_bytes: int | None = None) -> bytes:
    """Return the bytes of an opened file."""
    limit_bytes = limit_bytes or MAX_FILE_BYTES
    _check_size(stream.seek(0, os.SEEK_END), limit_bytes)
    stream.seek(0)
    return _read_within_limit(stream, limit_bytes)


def decode_text(stream: BinaryIO) -> str:
    """Return the decoded text of an opened file, with '\\n' line ends.

    A binary or empty file raises.
    """
    text = charsets.decode(read_all(stream)).text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\xa0", " ")  # Text copied from a web page is indented with these.
    if not text or text.isspace():
        raise PlacesimError("the file is empty")
    if "\0" in text:
        raise PlacesimError("this is a binary file, of no format that placesim reads")
    return text


def read_text(path: str | Path, *, is_utf_8: bool = False) -> str:
    """Return the text of a file, or of standard input for '-'.

    `is_utf_8` is for placesim's own files, and spares the start-up time of detecting an encoding.
    """
    with open_input(path) as stream:
        return read_all(stream).decode() if is_utf_8 else decode_text(stream)


def write_text(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step. On failure an existing file stays as it was.

    '-' is standard output. If the text is of a `FileKind`, it replaces only a file of that kind.
    """
    if path == STANDARD_STREAM:
        sys.stdout.write(text)
    else:
        write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: str | Path, data: bytes) -> None:
    """Replace `path` with `data` in one step, unless it holds a file of another kind."""
    with _writing(path):
        if is_stream(path):
            # A pipe or a device cannot be swapped for a file. Its reader may stop early.
            with suppress(BrokenPipeError):
                Path(path).write_bytes(data)
        else:
            if is_file(Path(path)):
                _check_replaceable(path, identify(data))
            _replace(Path(os.path.realpath(path)), data)


def check_writable(
    path: str | Path, others: Iterable[str | Path] = (), *, kind: FileKind | None = None
) -> None:
    """Refuse an output that a write of `kind` would refuse, before long work is done for it.

    `others` are files that it must not be, such as the command's other outputs.
    """
    if path == STANDARD_STREAM:
        raise PlacesimError("the output must be a file, as the report goes to standard output")
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    if is_folder(target):
        raise PlacesimError(f"{path}: cannot be written: is a directory")
    if not is_folder(target.parent):
        raise PlacesimError(f"{path}: cannot be written: no such file or directory")
    if str(target) in map(os.path.realpath, others):
        raise PlacesimError(f"{path}: {_ALSO_NEEDED}")
    if is_file(target):
        with _writing(path):
            _check_replaceable(path, kind)
            if usage := _usage.get():
                usage.outputs.add(_file_id(target.stat()))


def read_output(path: str | Path) -> bytes:
    """Return the bytes that a write to `path` would replace. A new file or a pipe has none."""
    if not is_file(Path(path)):
        return b""
    with _writing(path), Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
            raise PlacesimError(f"{path}: it exists and is too large to check, so write to another")
        return stream.read()


def is_stream(path: str | Path) -> bool:
    """Return whether the path names a pipe or a device, which holds nothing to keep."""
    exists = os.path.exists(path)  # noqa: PTH110
    return exists and not (is_file(Path(path)) or is_folder(Path(path)))


def is_file(path: Path) -> bool:
    """Return whether the path is a file. An overlong name gives False, where `Path` raises."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    """Return whether the path is a folder. An overlong name gives False, where `Path` raises."""
    return os.path.isdir(path)  # noqa: PTH112


def _file_id(status: os.stat_result) -> _FileId:
    return status.st_dev, status.st_ino


def _record_input(stream: BinaryIO) -> None:
    if usage := _usage.get():
        # A program may have put a stream in memory in the place of standard input.
        with suppress(io.UnsupportedOperation):
            file_id = _file_id(os.fstat(stream.fileno()))
            usage.inputs.add(file_id)
            if file_id in usage.outputs:
                raise PlacesimError(_ALSO_NEEDED)


def _check_replaceable(path: str | Path, kind: FileKind | None) -> None:
    usage = _usage.get()
    if usage and _file_id(Path(path).stat()) in usage.inputs:
        raise PlacesimError(f"{path}: {_ALSO_NEEDED}")
    if kind and (old := read_output(path)).strip() and identify(old) is not kind:
        raise PlacesimError(
            f"{path}: it exists and is not {kind.value}. Write to another file, or remove it first"
        )


@contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlacesimError(f"{path}: cannot be written: {_cause(error)}") from None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".placesim-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _unzip(data: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            return _read_within_limit(stream)
    except EOFError:
        raise PlacesimError("the gzip data is cut off") from None
    except (OSError, zlib.error) as error:
        raise PlacesimError(f"the gzip data is damaged ({error})") from None


def _unzip_lone_table(stream: BinaryIO) -> BinaryIO | None:
    """Return the CSV file in a zip archive that holds nothing else, or None for any other file."""
    stream.seek(0)
    if stream.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
        return None
    import zipfile

    try:
        with zipfile.ZipFile(stream) as archive:
            names = [n for n in archive.namelist() if n[-1:] != "/" and "__MACOSX" not in n]
            if len(names) != 1 or not names[0].lower().endswith(".csv"):
                return None
            with archive.open(names[0]) as member:
                return io.BytesIO(_read_within_limit(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        return None


def _read_within_limit(stream: IO[bytes] | gzip.GzipFile, limit_bytes: int | None = None) -> bytes:
    """Read a stream in chunks up to the size limit. One read would allocate all of that."""
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        _check_size(data.tell() + len(chunk), limit_bytes or MAX_FILE_BYTES)
        data.write(chunk)
    return data.getvalue()


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise PlacesimError(f"larger than the limit of {limit_bytes // 2**20:,} MiB")


def _cause(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
