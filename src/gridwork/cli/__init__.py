"""The `gridwork` command. Each subcommand is a module here."""

import typer

from gridwork.cli import build, cache, check, devices, doctor, ops, show

app = typer.Typer(
    help="GPU kernels in plain Python.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
# What follows the script's name is the script's own, even `--help`.
app.command(context_settings={"allow_interspersed_args": False})(check.check)
app.command()(build.build)
app.command()(devices.devices)
app.command()(doctor.doctor)
app.command()(show.show)
app.add_typer(cache.app, name="cache")
app.add_typer(ops.app, name="ops")
