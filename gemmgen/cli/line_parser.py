"""Parses the flags of one problem in a file, as a command parses its own."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import typer

from gemmgen.cli.flags import Given, takes_flags


def given_by(words: Sequence[str]) -> Given:
    return _parser().main(words, standalone_mode=False) if words else {}


@cache
def problem_flags() -> dict[str, bool]:
    """Return each flag's name, and whether it is a switch."""
    return {name: each.is_flag for each in _parser().params for name in each.opts}


@cache
def spellings() -> dict[str, str]:
    """Return a flag for each field of Flags."""
    return {each.name: each.opts[0] for each in _parser().params}


@cache
def _parser() -> Any:
    app = typer.Typer(add_completion=False)

    @app.command(add_help_option=False)
    @takes_flags
    def line(given: Given) -> Given:
        return given

    return typer.main.get_command(app)
