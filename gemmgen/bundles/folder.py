"""Puts a bundle in place whole, over nothing but an earlier one."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from gemmgen.bundles import manifest
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, StorageError


class _Files(msgspec.Struct):
    files: dict[str, str]


class _Listing(msgspec.Struct):
    contents: _Files


def path_of(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentTypeError(f"folder is {folder!r}; it must be a path")
    return Path(folder).expanduser().resolve()


def check_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise ArgumentError(f"{path} is a file; a bundle is a folder")
    own = set()
    with suppress(OSError, ValueError):
        listing = msgspec.json.decode((path / manifest.NAME).read_text("utf-8-sig"), type=_Listing)
        own = {manifest.NAME, *listing.contents.files}
    for found in path.rglob("*"):
        if (name := str(found.relative_to(path))) not in own and (
            found.is_symlink() or not found.is_dir()
        ):
            raise ArgumentError(
                f"{path} holds {name}, which is no part of a bundle and would be lost;"
                " give a folder that is new, empty or an earlier bundle"
            )


def write(path: Path, files: Mapping[str, bytes]) -> None:
    """It is written beside its place and renamed, so no reader finds a part of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gemmgen-", dir=path.parent) as drafts:
            draft, earlier = Path(drafts, "new"), Path(drafts, "old")
            for name, data in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(data)
            check_replaceable(path)
            try:
                if path.exists():
                    path.rename(earlier)
                draft.rename(path)
            except BaseException:
                if earlier.exists() and not path.exists():
                    earlier.rename(path)
                raise
    except OSError as error:
        raise StorageError(f"the bundle cannot be written to {path}: {error.strerror}") from error
