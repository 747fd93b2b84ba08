"""Puts a bundle in place whole, over nothing but an earlier one that is as it was built."""

import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from gemmgen.bundles import manifest
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, Error, StorageError

Result = TypeVar("Result")

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Files(msgspec.Struct):
    files: dict[str, str]


class _Unextended(manifest.Manifest, forbid_unknown_fields=True):
    """A manifest with no other field. The checksum would not show a note beside the contents."""


def path_of(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentTypeError(f"folder is {folder!r}; it must be a path")
    return Path(folder).expanduser().resolve()


def check_replaceable(path: Path) -> None:
    """Refuses if replacing the folder would lose anything that no build wrote."""
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise ArgumentError(f"{path} is a file; a bundle is a folder")
    try:
        read_whole(path, _check_files)
    except OSError as error:
        raise StorageError(f"{error.filename} cannot be read: {error.strerror}") from error


def read_whole(path: Path, read: Callable[[Path], Result]) -> Result:
    """Returns `read(path)`. It reads again if a build replaced the folder and made that fail."""
    while True:
        # While it is open, no other folder can get its inode.
        opened = os.open(path, os.O_PATH)
        try:
            return read(path)
        except (Error, OSError):
            if os.path.samestat(os.fstat(opened), path.stat()):
                raise
        finally:
            os.close(opened)


def write(path: Path, files: Mapping[str, bytes]) -> None:
    """Writes the folder beside its place and renames it, so that no reader finds a part of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gemmgen-", dir=path.parent) as drafts:
            (draft := Path(drafts, "new")).mkdir()
            if path.exists():
                _copy_permissions(path, draft)
            for name, data in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(data)
            check_replaceable(path)
            if path.exists():
                _exchange(draft, path)
            else:
                draft.rename(path)
    except OSError as error:
        raise StorageError(f"the bundle cannot be written to {path}: {error.strerror}") from error


def _check_files(path: Path) -> None:
    checksums = _listed_files(path)
    for found in sorted(path.rglob("*")):
        name = str(found.relative_to(path))
        if name in checksums:
            if not found.is_file() or manifest.checksum(found.read_bytes()) != checksums[name]:
                raise _changed(path, name)
        elif found.is_symlink() or not found.is_dir():
            raise ArgumentError(
                f"{path} holds {name}, which is no part of a bundle and would be lost;"
                " give a folder that is new, empty or an earlier bundle"
            )


def _listed_files(path: Path) -> dict[str, str]:
    """The checksums of a bundle's files, the manifest's among them."""
    if not (path / manifest.NAME).is_file():
        return {}
    data = (path / manifest.NAME).read_bytes()
    with suppress(ValueError, RecursionError):
        whole = msgspec.json.decode(data.decode("utf-8-sig"), type=_Unextended)
        if whole.format <= manifest.FORMAT and whole.is_intact:
            listed = msgspec.json.decode(whole.contents, type=_Files).files
            return listed | {manifest.NAME: manifest.checksum(data)}
    raise _changed(path, manifest.NAME)


def _changed(path: Path, name: str) -> ArgumentError:
    return ArgumentError(
        f"{path} holds {name}, which is not as gemmgen wrote it and would be lost;"
        f" give another folder, or remove {'the folder' if name == manifest.NAME else 'the file'}"
    )


def _copy_permissions(earlier: Path, draft: Path) -> None:
    """Gives the draft the earlier folder's owners and mode.

    That comes before any file is written, so that each inherits what it would have there.
    """
    status = earlier.stat()
    # Only root may give a folder away, and others only to their own groups.
    for owners in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(draft, *owners)
    shutil.copystat(earlier, draft)


def _exchange(draft: Path, path: Path) -> None:
    """Swaps two folders in one step, so a bundle is always there. Python has no call for it."""
    renameat2 = ctypes.CDLL(None, use_errno=True).renameat2
    if not renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE):
        return
    if (number := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(number, os.strerror(number))
    # The file system cannot, as NFS cannot.
    earlier = draft.with_name("old")
    try:
        path.rename(earlier)
        draft.rename(path)
    except BaseException:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        raise
