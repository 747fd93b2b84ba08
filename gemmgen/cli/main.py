"""The `gemmgen` command. Each subcommand imports its work when it runs, so that help is quick."""

import sys
from typing import Annotated

import typer
from typer import Option

from gemmgen.cli.flags import ProblemFlags, takes_problem
from gemmgen.model.errors import Error

app = typer.Typer(
    help="Batched matrix multiplication. Problems are given as to hipblaslt-bench: column-major.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TARGETS = (
    "cpu, x86-64-v3, x86-64-v4, aarch64, sm_80, sm_89, sm_90a,"
    " gfx90a, gfx942, gfx950, gfx1100 or gfx1201."
)


@app.command()
@takes_problem
def bench(
    problem: ProblemFlags,
    verify: Annotated[bool, Option("-v", "--verify", help="Check against float64.")] = False,
    iters: Annotated[int, Option("-i", "--iters", min=1, metavar="N", help="Timed calls.")] = 10,
    cold_iters: Annotated[
        int, Option("-j", "--cold_iters", min=0, metavar="N", help="Calls before those.")
    ] = 2,
    target: Annotated[str | None, Option(help=_TARGETS, show_default="the best present")] = None,
) -> None:
    """Time a problem on the best device present."""
    from gemmgen.cli import bench

    bench.bench(problem, target, verify, cold_iters, iters)


@app.command()
@takes_problem
def ir(
    problem: ProblemFlags,
    target: Annotated[str, Option(help=_TARGETS)] = "cpu",
    stage: Annotated[str, Option(help="linalg, tiled, vector, target, llvm or asm.")] = "linalg",
) -> None:
    """Print a stage of a problem's kernel. No device is needed."""
    from gemmgen.cli import operands
    from gemmgen.compiler.client import stage_text
    from gemmgen.plans import outline

    stand_ins = {name: operands.placeholder(problem, name) for name in problem.operands}
    keywords = operands.keywords(problem, stand_ins)
    recipe = outline(operands.function_of(problem), (), target, keywords).recipe
    typer.echo(stage_text(recipe, stage), nl=False)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="gemmgen", standalone_mode=False))
    except (Error, MemoryError) as error:
        sys.exit(f"gemmgen: {error}")
    except typer.TyperException as error:
        sys.exit(f"gemmgen: {error.format_message()}")
