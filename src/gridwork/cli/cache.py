"""`gridwork cache info | clear`."""

import contextlib

import typer

from gridwork.core import settings
from gridwork.jit import cache

app = typer.Typer(help="See or empty the folder of compiled code.", no_args_is_help=True)


def _sizes() -> list[int]:
    sizes = []
    for path in cache.entries():
        with contextlib.suppress(OSError):  # Another process may be making room.
            sizes.append(path.stat().st_size)
    return sizes


def _amount(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


@app.command()
def info() -> None:
    """Show where compiled code is kept, how much there is, and the limit."""
    sizes = _sizes()
    print(f"Folder   {settings.cache_folder() or 'none, since this user has no home. Set GRIDWORK_CACHE_DIR.'}")
    print(f"Entries  {len(sizes):,}")
    print(f"Size     {_amount(sum(sizes))}")
    print(f"Limit    {cache.LIMIT_BYTES / 2**30:g} GiB; the oldest entries make room for new ones")


@app.command()
def clear() -> None:
    """Delete all compiled code, and the choices of gw.autotune. Other files in the folder stay."""
    sizes = _sizes()
    try:
        cache.clear()
    except OSError as error:
        typer.echo(f"Error: {error.filename} cannot be deleted: {error.strerror}.", err=True)
        raise typer.Exit(1) from None
    print(f"Deleted {len(sizes):,} {'entry' if len(sizes) == 1 else 'entries'}, {_amount(sum(sizes))}.")
