"""Atomic file writes, and decompression within a size limit."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, BinaryIO

from sage_svm import limits
from sage_svm.errors import SizeLimitError

type PathLike = str | os.PathLike[str]

_MAX_COMPRESSION_RATIO = 100


def resolve_output_path(path: PathLike) -> Path:
    """Return the file that writing to ``path`` replaces; raise ``OSError`` if it is unwritable."""
    expanded = Path(path).expanduser()
    if expanded.exists() and not expanded.is_file():
        kind = "a directory" if expanded.is_dir() else "a pipe or a device, not a file"
        raise OSError(f"cannot write {path}: it is {kind}")
    target = expanded.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {path}: the directory {target.parent} does not exist"
        )
    for required in (target.parent, target):
        if required.exists() and not os.access(required, os.W_OK):
            raise PermissionError(f"cannot write {path}: {required} is read-only")
    return target


def check_outputs(outputs: Sequence[PathLike], inputs: Sequence[PathLike]) -> None:
    """Raise if an output is unwritable, or is the same file as an input or another output."""

    def is_same_file(a: Path, b: Path) -> bool:
        return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()

    targets = [resolve_output_path(path) for path in outputs]
    for target, source in itertools.product(targets, inputs):
        if is_same_file(target, Path(source).expanduser()):
            raise ValueError(f"{source} is an input file, so it will not be overwritten")
    for first, second in itertools.combinations(targets, 2):
        if is_same_file(first, second):
            raise ValueError(f"two outputs would both be written to {first}; use different paths")


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces ``path`` once it is flushed to disk."""
    target = resolve_output_path(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _get_max_unpacked_size(packed_size: int) -> int:
    return limits.UNPACKED.most + _MAX_COMPRESSION_RATIO * packed_size


def check_unpacked_size(size: int, packed_size: int) -> None:
    """Raise ``SizeLimitError`` if ``packed_size`` bytes may not decompress to ``size`` bytes."""
    if size > (max_size := _get_max_unpacked_size(packed_size)):
        raise SizeLimitError(
            f"its {packed_size:,} bytes unpack to more than {max_size:,}: the limit is "
            f"{_MAX_COMPRESSION_RATIO} times the file's size, and {limits.UNPACKED.most:,} "
            f"{limits.UNPACKED.counted}. {limits.UNPACKED.alternative}"
        )


def read_decompressed(stream: IO[bytes], packed_size: int) -> bytes:
    """Read a decompressing stream, stopping at the size limit."""
    data = stream.read(_get_max_unpacked_size(packed_size) + 1)
    check_unpacked_size(len(data), packed_size)
    return data


def check_archive(data: bytes) -> None:
    """Raise ``SizeLimitError`` for a ZIP archive past the size limit; ignore other data."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_unpacked_size(sum(member.file_size for member in archive.infolist()), len(data))
