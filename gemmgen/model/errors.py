"""Every failure that gemmgen reports."""


class Error(Exception):
    """The base of all of gemmgen's errors. One for a wrong argument is also a `ValueError` or a
    `TypeError`, and is raised before anything is written.

    Example:
        >>> import numpy as np, gemmgen
        >>> try:
        ...     gemmgen.gemm(np.ones((3, 4)), np.ones((5, 6)))
        ... except gemmgen.Error as error:
        ...     print(error)
        a has shape (3, 4) and b has shape (5, 6): k is 4 in a and 5 in b
    """


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or its elements, have the wrong type."""


class UnsupportedError(Error):
    """The call is legal, but this target has no kernel for it."""


class OutOfMemoryError(Error, MemoryError):
    """The host has no room for a result."""


class CompileError(Error):
    """The compiler failed, crashed or hung."""


class NoCompilerError(CompileError):
    """A kernel would have to be compiled, and the compiler is not installed."""


class StorageError(Error):
    """A bundle, a tuning record or the log is damaged, too new, or cannot be written."""


class DeviceError(Error):
    """A device, its driver or the package that reaches it is missing or has failed."""
