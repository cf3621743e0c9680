"""The commands and their help. Each imports what it needs when it runs, so that help and completion are quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from workflows.cli import cache

app = typer.Typer(
    help="Look into, stop and repeat runs. "
    "Start them with `python -m workflows.train`, `.run`, `.pipeline`, `.stage` or `.check`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _complete(incomplete: str) -> list[str]:
    records = ("run.json", "sweep.json", "pipeline.json")
    folders = (path.parent for name in records for path in Path().glob(f"results/*/{name}"))
    return [name for name in ("latest", *sorted(map(str, folders))) if name.startswith(incomplete)]


_RUN_HELP = "The directory of a run, sweep or pipeline, its name, a Slurm job id, or `latest`."
Run = Annotated[str, typer.Argument(metavar="RUN", help=_RUN_HELP, autocompletion=_complete)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
ConfigDirs = Annotated[list[Path] | None, typer.Option("--config-dir", help="Look for config groups here first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class _TakesArguments(TyperCommand):
    """A command that keeps what follows `RUN ... --` apart, in `context.obj`. Typer would mix it with the overrides."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args[1:]:
            end = args.index("--", 1)
            args, ctx.obj = args[:end], args[end + 1 :]
        return super().parse_args(ctx, args)


_ARGUMENTS_HELP = "End the line with `-- ARGUMENT ...` to give a script new arguments."


@app.command()
def status(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN_HELP, autocompletion=_complete)] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs started from here, or show one. Records are checked against the scheduler."""
    from workflows.cli import status

    status.show(run, as_json)


@app.command()
def top(
    run: Run = "latest",
    as_json: Annotated[bool, typer.Option("--json", help="Print one snapshot as JSON, and exit.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Print one screen, and exit.")] = False,
) -> None:
    """Watch a run: its step, loss and rate, and what each rank uses."""
    from workflows.cli import top

    top.show(run, as_json=as_json, once=once)


@app.command()
def logs(
    run: Run = "latest",
    rank: Annotated[list[int] | None, typer.Option("--rank", "-r", help="This rank's. May be repeated.")] = None,
    merged: Annotated[bool, typer.Option("--all", "--merged", "-a", help="Every rank's, merged by time.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    attempt: Annotated[int | None, typer.Option(help="By default, the last.")] = None,
) -> None:
    """Print output: the culprit's after a failure, and otherwise rank 0's. Of a pipeline, each step's in turn."""
    from workflows.cli import logs

    logs.show(run, rank or [], merged=merged, follow=follow, number=attempt)


@app.command()
def diagnose(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN|BUNDLE|LOG...", help="Logs may be gzipped, in a folder, or - for standard input."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the root cause, from a run or from the logs of any job."""
    from workflows.cli import diagnose

    diagnose.show(sources or [], as_json)


@app.command()
def stacks(run: Run = "latest", as_json: AsJson = False) -> None:
    """Show where every rank of a live job is, and leave it running."""
    from workflows.cli import diagnose

    diagnose.show_stacks(run, as_json)


@app.command()
def cancel(run: Run) -> None:
    """End a run, a sweep or a pipeline for good."""
    from workflows.cli import actions

    actions.cancel(run)


@app.command(cls=_TakesArguments, epilog=_ARGUMENTS_HELP)
def resume(context: typer.Context, run: Run, overrides: Overrides = None, config_dir: ConfigDirs = None) -> None:
    """Continue a failed or cancelled run in its own directory, or run what a sweep or pipeline is missing."""
    from workflows.cli import actions

    raise typer.Exit(actions.resume(run, overrides or [], config_dir or [], context.obj))


@app.command(cls=_TakesArguments, epilog=_ARGUMENTS_HELP)
def rerun(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN|BUNDLE", help=_RUN_HELP, autocompletion=_complete)],
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    stand_in: Annotated[
        bool, typer.Option("--stand-in", help="For the reference trainer: made-up data of the recorded shapes.")
    ] = False,
) -> None:
    """Start the same code and config as a new run. A bundle runs on this machine, unless cluster= says otherwise."""
    from workflows.cli import actions

    raise typer.Exit(actions.rerun(run, overrides or [], config_dir or [], context.obj, stand_in=stand_in))


@app.command()
def bundle(
    run: Run = "latest",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, NAME.tar.gz here.")] = None,
    with_data: Annotated[
        bool, typer.Option("--with-data", help="Add checkpoints, outputs, saved batches and pickles.")
    ] = False,
) -> None:
    """Pack a run's code, config, versions, verdict and logs, to send to a colleague. Prints the archive's path."""
    from workflows.cli import actions

    actions.bundle(run, output, with_data=with_data)


app.add_typer(cache.app, name="cache")
