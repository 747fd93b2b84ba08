"""The process's settings as text, which a graph holds so that its backward pass has them too."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from torch.compiler import is_dynamo_compiling

from gemmgen.arrays import torch_private
from gemmgen.model.configuration import Configuration, applied, applying, current


def now() -> str:
    """The current settings. Compiled code is compiled again if they have changed."""
    if is_dynamo_compiling():
        return torch_private.while_compiling("gemmgen.configure", _now)
    return _now()


def of_a_backward_pass() -> str | None:
    """The running backward pass's settings, or None for those that hold as an operator runs."""
    return None if applied() is None else _now()


def holding(text: str | None) -> AbstractContextManager[None]:
    is_so = text is None or _configuration(text) == current()
    return nullcontext() if is_so else applying(_configuration(text))


def _now() -> str:
    return " ".join(map(str, map(int, current())))


@cache
def _configuration(text: str) -> Configuration:
    threads, max_sms, batch_invariant = map(int, text.split())
    return Configuration(threads, max_sms, bool(batch_invariant))
