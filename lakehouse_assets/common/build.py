"""Telling whether an executor has the driver's code, and the libraries that it needs.

An executor runs this before anything else of ours, so it imports only the standard library, and `require`
keeps its name and its arguments from one version to the next.
"""

import hashlib
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.resources.abc import Traversable
from importlib.util import find_spec
from typing import Any, NamedTuple

PACKAGES = ("lakehouse_assets", "pyspark_lakehouse", "storage_core")
# Those of our dependencies that tasks import.
LIBRARIES = (
    *("fastavro", "fsspec", "msgspec", "numpy", "pandas"),
    *("pendulum", "pyarrow", "pyroaring", "s3fs", "sqlglot"),
)
UNFIT = "Unfit Spark executor: "

_DISTRIBUTION = "lakehouse-assets"
_LOWEST = re.compile(r"([\w-]+)(?:\[[\w,-]+\])?[^;]*?>=([\d.]+)")


class Build(NamedTuple):
    """One copy of our code. A version number alone would not tell two builds of a clone apart."""

    version: str
    digest: str
    host: str
    folder: str
    lowest: tuple[tuple[str, str], ...]  # each library's oldest version that serves

    def __str__(self) -> str:
        return f"{self.version} (build {self.digest[:8]})"


@cache
def here() -> Build:
    """The copy that this process runs."""
    digest = hashlib.sha256()
    for name, text in sources():
        digest.update(f"{name} {len(text)} ".encode() + text)
    version, lowest = "of an unknown version", {}
    with suppress(metadata.PackageNotFoundError):
        installed = metadata.distribution(_DISTRIBUTION)
        version = installed.version
        lowest = {found[1]: found[2] for line in installed.requires or () if (found := _LOWEST.match(line))}
    return Build(version, digest.hexdigest(), *_place(), tuple((n, lowest.get(n, "0")) for n in LIBRARIES))


def sources() -> Iterator[tuple[str, bytes]]:
    """Each module's path and text, whether they lie in a folder or in an archive."""
    for package in PACKAGES:
        if (spec := find_spec(package)) is not None:
            loader: Any = spec.loader
            yield from _modules(loader.get_resource_reader(package).files(), package)


@cache
def require(*theirs: Any) -> None:
    """On an executor: raise, unless it can run what a driver of that `Build` sends."""
    driver = Build(*theirs[: len(Build._fields)])
    python = f"{sys.executable} on {socket.gethostname()}"
    if lacking := [(name, lowest, has) for name, lowest in driver.lowest if (has := _lack(name, lowest))]:
        wanted = " ".join(name if lowest == "0" else f"'{name}>={lowest}'" for name, lowest, _ in lacking)
        raise RuntimeError(
            f"{UNFIT}{python} has {' and '.join(has for _, _, has in lacking)}. "
            f"On every worker, run: pip install {wanted}"
        )
    # The driver's own files may have been edited since it started.
    if _place() != (driver.host, driver.folder) and (own := here()).digest != driver.digest:
        raise RuntimeError(
            f"{UNFIT}{python} runs lakehouse-assets {own} from {own.folder}, but the driver runs {driver}. "
            "Install the driver's version there, or set spark.lakehouse.ship=true before Spark starts."
        )


def _place() -> tuple[str, str]:
    return socket.gethostname(), __file__.rsplit("/", 2)[0]


def _modules(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and not entry.name.startswith("."):
            yield f"{path}/{entry.name}", entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules(entry, f"{path}/{entry.name}")


def _lack(library: str, lowest: str) -> str:
    if find_spec(library) is None:
        return f"no {library}"
    try:
        version = metadata.version(library)
    except metadata.PackageNotFoundError:
        return ""
    return f"{library} {version}" if _numbers(version) < _numbers(lowest) else ""


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", f"{version}.0.0")[:3]]
