"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()


def run_script(source, **environment):
    return output_of(start("-c", textwrap.dedent(source), **environment))


def command(line, *more, without="torch", **environment):
    """The command line must not need PyTorch, so here it cannot have it."""
    script = f"import sys; sys.modules['{without}'] = None; import gemmgen.__main__"
    return start("-c", script, *line.split(), *map(str, more), **environment)


def failure_of(process):
    """Its one line."""
    output, errors = process.communicate()
    assert (process.returncode, output, len(errors.splitlines())) == (1, "", 1), errors
    return errors
