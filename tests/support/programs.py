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
