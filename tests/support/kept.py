"""Keeps what slow tools made from one run of the tests to the next, by a hash of all their input.

It imports only the standard library, since `bin/iree-compile` runs it for every kernel.
"""

import hashlib
import os
import pickle
import time

FOLDER = "GEMMGEN_TESTS_KEEP"
_SECONDS_UNUSED = 14 * 24 * 3600


def kept(inputs, make):
    """Return `make()`, or what it returned for these inputs before. A failure is not kept."""
    path = os.path.join(os.environ[FOLDER], hashlib.sha256(repr(inputs).encode()).hexdigest())
    try:
        with open(path, "rb") as file:
            os.utime(path)
            return pickle.load(file)
    except FileNotFoundError:
        made = make()
    draft = f"{path}.{os.urandom(8).hex()}"
    with open(draft, "wb") as file:
        pickle.dump(made, file)
    os.replace(draft, path)
    return made


def drop_the_unused():
    for entry in os.scandir(os.environ[FOLDER]):
        if entry.is_file() and time.time() - entry.stat().st_mtime > _SECONDS_UNUSED:
            os.unlink(entry.path)
