"""Reads the files that commands are given."""

import sys

from gemmgen.model.errors import ArgumentError


def text_of(path: str) -> str:
    """The text of a file, or for `-` of standard input."""
    try:
        with open(
            sys.stdin.fileno() if path == "-" else path, encoding="utf-8-sig", closefd=path != "-"
        ) as file:
            return file.read()
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as that") from error
