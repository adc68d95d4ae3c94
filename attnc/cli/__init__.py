"""The `attnc` command. Only the subcommands that run kernels import torch."""

from importlib import metadata

import typer

from attnc.cli import bench, check, doctor, explain, gen, new, runs, tune, verify
from attnc.cli.options import option
from attnc.cli.output import reporting_errors
from attnc.targets.base import required


def lsp() -> None:
    """Serve diagnostics and hover to an editor, over stdin and stdout. Needs pygls."""
    required("the language server", "pygls", "lsp")
    from attnc.editor.server import SERVER

    SERVER.start_io()


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    new.new,
    check.check,
    explain.explain,
    gen.gen,
    verify.verify,
    runs.runs,
    bench.bench,
    tune.tune,
    doctor.doctor,
    lsp,
):
    app.command()(reporting_errors(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"attnc {metadata.version('attnc')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = option(
        "--version", "Show the version.", False, callback=_show_version, is_eager=True
    ),
) -> None:
    """Compile attention specs to paged-attention kernels.

    Exit status: 0 success, 1 a bad spec or a failed check, 2 wrong usage.
    """


def main() -> None:
    app(prog_name="attnc")
