"""The cache's folder: files that appear whole, that no other user can plant, and only so many."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 2**29
_KERNELS = "[0-9a-f]" * 64 + ".kernel"
_DRAFT = ".gemmgen-draft-"
_SECONDS_UNTIL_A_DRAFT_IS_ABANDONED = 3600
_WRITABLE_BY_OTHERS = 0o022


def folder() -> Path:
    if chosen := os.environ.get("GEMMGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gemmgen")


def stored_kernels() -> list[Path]:
    return list(folder().glob(_KERNELS))


def read_kernel(key: str) -> bytes | None:
    """Returns a stored kernel's bytes, or None.

    An entry is a checksum and then the kernel. A damaged one counts as missing, and since a kernel
    is code, so does one that another user could have written.
    """
    try:
        with open(folder() / f"{key}.kernel", "rb", opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
                return None
            entry = file.read() or b""
            with suppress(OSError):
                os.utime(file.fileno())
    except OSError:
        return None
    body = entry[hashlib.sha256().digest_size :]
    return body if entry == _sealed(key, body) else None


def write_kernel(key: str, body: bytes) -> None:
    """Stores a kernel's bytes if it can, since a failure costs only a later compile."""
    with suppress(OSError):
        publish(folder() / f"{key}.kernel", _sealed(key, body))
        _trim()


def publish(path: Path, contents: bytes) -> None:
    """Writes a file so that other processes see all of it, or none of it."""
    for parent in (folder(), path.parent):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim() -> None:
    """Deletes the least recently used kernels past the limit, and what killed processes left."""
    room = MOST_BYTES
    for status, path in sorted(_statuses(_KERNELS), key=lambda x: -x[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
    for status, path in _statuses(_DRAFT + "*"):
        if time.time() - status.st_mtime > _SECONDS_UNTIL_A_DRAFT_IS_ABANDONED:
            path.unlink(missing_ok=True)


def _statuses(pattern: str) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in folder().glob(pattern):
        # Another process may be trimming too.
        with suppress(FileNotFoundError):
            found.append((path.lstat(), path))
    return [(status, path) for status, path in found if status.st_uid == os.geteuid()]


def _sealed(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest() + body


def _without_waiting(path: str, flags: int) -> int:
    """Opens a file without blocking, as a pipe in an entry's place would for ever."""
    return os.open(path, flags | os.O_NONBLOCK)
