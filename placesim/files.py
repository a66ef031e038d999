"""The input layer that every reader shares, and a write that cannot leave half a file."""

import codecs
import gzip
import io
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from placesim.errors import PlacesimError

MAX_FILE_BYTES = 512 * 2**20
STANDARD_STREAM = "-"
ZIP_MAGIC = b"PK\x03\x04"

_CHUNK_BYTES = 2**22
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def opened(path: str | Path) -> Iterator[BinaryIO]:
    """A file, or standard input for '-', unzipped and seekable.

    Errors give the cause alone, so that the caller can say which file it was.
    """
    try:
        with ExitStack() as stack:
            stream = sys.stdin.buffer
            if path != STANDARD_STREAM:
                stream = stack.enter_context(Path(path).open("rb"))
            if path == STANDARD_STREAM or not stream.seekable():
                stream = io.BytesIO(_within_limit(stream))
            if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
                stream = io.BytesIO(_unzip(read_all(stream)))
            stream = _lone_table(stream) or stream
            stream.seek(0)
            yield stream
    except OSError as error:
        raise PlacesimError(_cause(error)) from None


def read_all(stream: BinaryIO, limit_bytes: int | None = None) -> bytes:
    """The bytes of an opened file."""
    limit_bytes = limit_bytes or MAX_FILE_BYTES
    _check_size(stream.seek(0, os.SEEK_END), limit_bytes)
    stream.seek(0)
    return _within_limit(stream, limit_bytes)


def text_of(stream: BinaryIO) -> str:
    """The text of an opened file, decoded and with '\\n' line ends."""
    text = _decode(read_all(stream)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\xa0", " ")  # Text copied from a web page is indented with these.
    if not text or text.isspace():
        raise PlacesimError("the file is empty")
    if "\0" in text:
        raise PlacesimError("this is a binary file, of no format that placesim reads")
    return text


def read_text(path: str | Path) -> str:
    """The text of a file, or of standard input for '-'."""
    with opened(path) as stream:
        return text_of(stream)


def write_text(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step. On failure an existing file stays as it was.

    '-' is standard output.
    """
    if path == STANDARD_STREAM:
        sys.stdout.write(text)
    else:
        write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: str | Path, data: bytes) -> None:
    """Like `write_text`, for a file."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device cannot be swapped for a file, and holds nothing to keep.
            Path(path).write_bytes(data)
        else:
            _replace(Path(path).resolve(), data)
    except OSError as error:
        raise PlacesimError(f"{path}: cannot be written: {_cause(error)}") from None


def check_writable(path: str | Path, others: Iterable[str | Path] = ()) -> None:
    """Refuse an output before long work is done for it. `others` must not be written over."""
    if path == STANDARD_STREAM:
        raise PlacesimError("the output must be a file, as the report goes to standard output")
    target = os.path.realpath(path)
    if is_folder(Path(target)):
        raise PlacesimError(f"{path}: cannot be written: is a directory")
    if not is_folder(Path(target).parent):
        raise PlacesimError(f"{path}: cannot be written: no such file or directory")
    if target in map(os.path.realpath, others):
        raise PlacesimError(f"{path}: this command also needs that file, so write to another")


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but false where that raises, as it does for an overlong name."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    """Like `Path.is_dir`, but false where that raises."""
    return os.path.isdir(path)  # noqa: PTH112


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
            return _within_limit(stream)
    except EOFError:
        raise PlacesimError("the gzip data is cut off") from None
    except (OSError, zlib.error) as error:
        raise PlacesimError(f"the gzip data is damaged ({error})") from None


def _lone_table(stream: BinaryIO) -> BinaryIO | None:
    """What a zip archive holds, if that is one CSV file. Other archives are a format's own."""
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
                return io.BytesIO(_within_limit(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        return None


def _within_limit(stream: IO[bytes] | gzip.GzipFile, limit_bytes: int | None = None) -> bytes:
    """One large read would claim room for the whole limit, however small the file."""
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        _check_size(data.tell() + len(chunk), limit_bytes or MAX_FILE_BYTES)
        data.write(chunk)
    return data.getvalue()


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise PlacesimError(f"larger than the limit of {limit_bytes // 2**20:,} MiB")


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
