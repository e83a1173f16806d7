"""How a command ends: with a status that tells a scheduler what to do next, and without a stack trace."""

import errno
import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import typer

from lakehouse_assets.cli.output import complain
from storage_core import errors

BAD_INPUT = 1
USAGE = 2
NOT_FOUND = 3
DAMAGED = 4
UNKNOWN_OUTCOME = 5
DIFFERS = 6
BUG = 70  # EX_SOFTWARE
TRY_AGAIN = 75  # EX_TEMPFAIL

_STATUSES = (
    (errors.NotFound, NOT_FOUND),
    (errors.Corrupt, DAMAGED),
    (errors.CommitUnknown, UNKNOWN_OUTCOME),
    (errors.CommitConflict, TRY_AGAIN),
    (errors.Unavailable, TRY_AGAIN),
)
# What needs a person goes before what another attempt may mend.
_GRAVEST_FIRST = (DAMAGED, DIFFERS, BAD_INPUT, NOT_FOUND, UNKNOWN_OUTCOME, TRY_AGAIN)


class Terminated(KeyboardInterrupt):
    """SIGTERM, with which a scheduler ends a task. It is cleaned up after as Ctrl-C is."""


def status_of(error: errors.LakehouseError) -> int:
    """The exit status for an error."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), BAD_INPUT)


def exit_with_gravest(statuses: Iterable[int]) -> None:
    """End the command if anything has failed."""
    if failed := list(statuses):
        raise typer.Exit(min(failed, key=_GRAVEST_FIRST.index))


def own_the_process() -> None:
    """Handle signals. After the first, a second ends the process at once, which tables survive."""

    def interrupt(number: int, _: object) -> NoReturn:
        signal.signal(number, signal.SIG_DFL)
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """A command that turns whatever stops it into a message and a status."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        try:
            command(**given)
            sys.stdout.flush()
        except (typer.Exit, typer.BadParameter):
            raise
        except KeyboardInterrupt as interrupt:
            complain("Interrupted.")
            raise typer.Exit(
                128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
            ) from None
        except Exception as error:  # noqa: BLE001 - Python's own status, 1, would blame the input
            raise typer.Exit(_reported(error)) from None

    return run


def _reported(error: Exception) -> int:
    if isinstance(error, errors.LakehouseError):
        complain(f"error: {error}")
        return status_of(error)
    if isinstance(error, BrokenPipeError):
        _discard_output()
        return 128 + signal.SIGPIPE
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        _discard_output()
        complain(f"error: cannot write {error.filename or 'the output'}: {error.strerror}.")
        return TRY_AGAIN
    complain(
        "".join(traceback.format_exception(error))
        + "error: this is a fault of the program. Please report it."
    )
    return BUG


def _discard_output() -> None:
    """Python would try to flush once more as it exits, and complain."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
