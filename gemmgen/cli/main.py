"""The `gemmgen` command. Each subcommand imports its work when it runs, so that help is quick."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gemmgen import __version__
from gemmgen.cli.flags import Given, takes_flags
from gemmgen.cli.words import respelled
from gemmgen.model.errors import ArgumentError, Error

if TYPE_CHECKING:
    from gemmgen.cli.sources import Problems

app = typer.Typer(
    help="""Batched matrix multiplication. Problems are given as to hipblaslt-bench: column-major.

    \b
      gemmgen bench -m 1024 -n 1024 -k 1024 --batch_count 8 --verify
      gemmgen build --from calls.log --target sm_90a gfx942 -o kernels
    """,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TARGET = "One of `gemmgen targets`."
Target = Annotated[str | None, Option(metavar="T", help=f"{_TARGET} The best present by default.")]
Edited = Annotated[
    str | None,
    Option("--input", metavar="FILE", help="An edited linalg stage. It needs no other flags."),
]

_ignored: list[str] = []


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"gemmgen {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _problems(given: Given, edited: str | None = None) -> "Problems":
    from gemmgen.cli.sources import Problems

    return Problems(given, _ignored, edited)


def bench(
    given: Given,
    target: Target = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
    edited: Edited = None,
) -> None:
    """Time problems, and print hipblaslt-bench's CSV.

    \b
      gemmgen bench -r bf16_r -m 4096 -n 4096 -k 4096 --transA T --verify
      gemmgen bench --grouped_gemm -m 64 -n 10 -k 32 -m 128 -n 20 -k 32
      gemmgen bench --mode ragged --batch_count 64 -m 768 -n 8192 -k 2048
      gemmgen bench --from calls.log --json
      gemmgen bench --input kernel.mlir
    """
    from gemmgen.cli.bench import bench

    problems = _problems(given, edited)
    problems.for_each(lambda line: bench(line, target, as_json))
    problems.stop_if_faulty()


def tune(given: Given, target: Target = None) -> None:
    """Time each configuration, and store the fastest correct one.

    \b
      gemmgen tune -r bf16_r -m 768 -n 512 -k 2048 --batch_count 128
      gemmgen tune --from calls.log
    """
    from gemmgen.cli.tune import tune

    problems = _problems(given)
    tune(problems, target)
    problems.stop_if_faulty()


def build(
    given: Given,
    output: Annotated[str, Option("-o", "--output", metavar="FOLDER", help="The bundle.")],
    target: Annotated[list[str], Option(metavar="T...", help="Any of `gemmgen targets`.")],
    vmfb: Annotated[bool, Option("--vmfb", help="Add modules for iree-run-module.")] = False,
    edited: Edited = None,
    blas: Annotated[
        list[str] | None,
        Option(metavar="L...", help="In place of problems, a BLAS for any of s, d, c, z and h."),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="MxNxK...", help="With --blas, add a shape's own kernels.")
    ] = None,
) -> None:
    """Compile problems into a bundle, for Python and C. No device is needed.

    \b
      gemmgen build -m 4096 -n 1:8192 -k 4096 --name up --target sm_90a cpu -o kernels
      gemmgen build --from calls.log --target gfx942 -o kernels
      gemmgen build --blas s d c z --shape 8x8x8 --target cpu sm_90a -o blas
    """
    from gemmgen.cli import blas_bundle
    from gemmgen.cli.build import build

    if blas:
        others = {name: x for name, x in {"vmfb": vmfb, "input": edited}.items() if x}
        blas_bundle.build(blas, shape or [], given | others, target, output)
    elif shape:
        raise ArgumentError("--shape needs --blas; a problem's sizes are -m, -n and -k")
    else:
        build(_problems(given, edited), target, output, vmfb)


def ir(
    given: Given,
    target: Annotated[str, Option(metavar="T", help=_TARGET)] = "cpu",
    stage: Annotated[
        str, Option(metavar="S", help="linalg, tiled, vector, target, llvm or asm.")
    ] = "linalg",
    edited: Edited = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="FOLDER", help="Write every stage there.")
    ] = None,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Leave out the report.")] = False,
) -> None:
    """Print a stage of a problem's kernel, and report what it uses. No device is needed.

    \b
      gemmgen ir -m 2048 -n 2048 -k 2048 --target sm_90a --stage asm
      gemmgen ir -r f32_r > kernel.mlir
      gemmgen ir --input kernel.mlir -o stages
    """
    from gemmgen.cli.stages import ir

    problems = _problems(given, edited)
    problems.stop_if_faulty()
    if (count := len(problems.entries)) > 1 and (output or edited):
        raise ArgumentError(f"--output and --input take one problem, and there are {count}")
    problems.for_each(lambda line: ir(line, target, stage, output, quiet))
    problems.stop_if_faulty()


def targets() -> None:
    """List the targets, and what here runs each."""
    from gemmgen.cli import inventory

    inventory.targets()


def cache(
    action: Annotated[str | None, Argument(metavar="[clear]", help="Remove the kernels.")] = None,
    tuning: Annotated[bool, Option("--tuning", help="Clear the tuning records too.")] = False,
) -> None:
    """Show the cache, or clear it.

    \b
      gemmgen cache
      gemmgen cache clear --tuning
    """
    from gemmgen.cli import inventory

    if action == "clear":
        inventory.clear_cache(tuning)
    elif action or tuning:
        raise ArgumentError(f"cache takes clear or nothing, not {action or '--tuning'!r}")
    else:
        inventory.show_cache()


def main() -> None:
    try:
        words, _ignored[:] = respelled(sys.argv[1:] or ["--help"])
        for command in (bench, tune, build, ir):
            # Declaring a command's many flags takes a tenth of the time that help does.
            is_named = words[:1] == [command.__name__]
            declared = takes_flags(command) if is_named else lambda: None
            app.command(command.__name__, help=command.__doc__)(declared)
        app.command()(targets)
        app.command()(cache)
        sys.exit(app(words, prog_name="gemmgen", standalone_mode=False))
    except (Error, MemoryError) as error:
        sys.exit(f"gemmgen: {error}")
    except typer.TyperException as error:
        sys.exit(f"gemmgen: {error.format_message()}")
