"""Asking before anything is deleted."""

import sys

import typer

from lakehouse_assets.cli.exit_status import BAD_INPUT, USAGE
from lakehouse_assets.cli.output import complain, visible


def must_ask(subject: str, *, yes: bool, dry_run: bool | None) -> bool:
    """Whether to `ask` first. `dry_run` is None for a command that has none.

    Without a terminal the command ends here, whether or not it would find anything to delete: a script
    that lacks --yes then fails on its first run, and not on the night when something first expires.
    """
    if yes or dry_run:
        return False
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        preview = "" if dry_run is None else ", or --dry-run to see what it would do"
        complain(f"error: {subject}, and there is no terminal to ask on. Give --yes{preview}.")
        raise typer.Exit(USAGE)
    return True


def agrees(question: str) -> bool:
    """Ask on the terminal. Anything but yes is no."""
    sys.stderr.write(f"{visible(question)} [y/N] ")
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    complain("Nothing was changed.")
    return False


def ask(question: str) -> None:
    """End the command unless the user agrees."""
    if not agrees(question):
        raise typer.Exit(BAD_INPUT)
