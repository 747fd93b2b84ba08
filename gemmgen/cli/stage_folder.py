"""Writes the stages to a folder, and never over a file that someone else wrote or edited."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from gemmgen.model.errors import StorageError

# The checksum of each file as it was written, in the form that `sha256sum -c` reads.
_RECORD = ".gemmgen-stages"


def write_stages(folder: Path, texts: Mapping[str, str]) -> None:
    """Write each text under its name, or none of them if that would lose a file's contents."""
    try:
        record = _record_of(folder)
        new = {name: _checksum(text.encode()) for name, text in texts.items()}
        edited = [
            str(path)
            for name in texts
            if (path := folder / name).exists()
            and _checksum(path.read_bytes()) not in (record.get(name), new[name])
        ]
        if edited:
            raise StorageError(
                f"{', '.join(edited)} would be overwritten, and gemmgen did not write"
                f" {'them as they are' if edited[1:] else 'it as it is'}; move your edits away,"
                " choose another folder, or give an edited linalg stage to --input"
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode())
        lines = (f"{checksum}  {name}\n" for name, checksum in (record | new).items())
        (folder / _RECORD).write_text("".join(lines), "utf-8")
    except OSError as error:
        raise StorageError(f"the stages cannot be written to {folder}: {error.strerror}") from error


def holds(path: Path, text: str) -> bool:
    """Return whether the file has this text, as `files.text_of` would read it."""
    try:
        return path.read_text("utf-8-sig", "replace") == text
    except OSError:
        return False


def _record_of(folder: Path) -> dict[str, str]:
    path = folder / _RECORD
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    return {name: checksum for checksum, _, name in (line.partition("  ") for line in lines)}


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
