"""Colours a stage for a terminal."""

import os
from typing import Any, ClassVar

from pygments import format as formatted
from pygments import token
from pygments.formatters import TerminalFormatter
from pygments.lexer import RegexLexer
from pygments.lexers import get_lexer_by_name

_LEXERS = {"ll": "llvm", "ptx": "ptx", "s": "gas"}


class _MlirLexer(RegexLexer):
    """A lexer for MLIR, which Pygments lacks."""

    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"//.*", token.Comment),
            (r'"?\b[a-z_]+(\.\w+)+"?', token.Keyword),
            (r'"(\\.|[^"\\])*"', token.String),
            (r"%[\w.$#-]+", token.Name.Variable),
            (r"[@^#!][\w.$]+", token.Name.Function),
            (r"\b(tensor|memref|vector|complex|index|[if]\d+\w*|bf16)\b", token.Keyword.Type),
            (r"-?\d+(\.\d+(e[-+]\d+)?)?", token.Number),
            (r"\w+|\s+|.", token.Text),
        ]
    }


def highlighted(text: str, suffix: str) -> str:
    if os.environ.get("NO_COLOR"):
        return text
    lexer = get_lexer_by_name(_LEXERS[suffix]) if suffix in _LEXERS else _MlirLexer()
    # The lexers for assembly do not know every instruction's syntax, which is no error.
    pieces = ((token.Text if x is token.Error else x, y) for x, y in lexer.get_tokens(text))
    return str(formatted(pieces, TerminalFormatter()))
