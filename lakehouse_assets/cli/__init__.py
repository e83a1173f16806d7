"""The `lakehouse` command. `commands` lists the subcommands, which only parse, call and print.

Each imports what it needs when it runs, so that help is instant. Results go to standard output and all else
to standard error, and a command that deletes for good asks first.
"""

import sys
from collections.abc import Sequence

from lakehouse_assets.cli import exit_status
from lakehouse_assets.cli.commands import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's, and exit."""
    if arguments is None:
        exit_status.own_the_process()
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        # What goes into a file or a pipe is UTF-8 under any locale.
        reconfigure(
            encoding=sys.stdout.encoding if sys.stdout.isatty() else "utf-8", errors="backslashreplace"
        )
    app(args=arguments, prog_name="lakehouse")
