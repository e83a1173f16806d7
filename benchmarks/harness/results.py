"""Figures, and the file in which each suite's last run keeps them."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "results"


@dataclass(frozen=True)
class Figure:
    """Our value beside others'. Lower is better. It has a target, or else names its work."""

    target: str | None
    work: str | None
    case: str
    unit: str
    ours: float
    others: dict[str, float]

    @property
    def key(self):
        return self.target, self.work, self.case

    @property
    def rival(self):
        return min(self.others, key=self.others.get)

    @property
    def theirs(self):
        return self.others[self.rival]


@dataclass(frozen=True)
class Run:
    date: str
    machine: str
    rows: int
    rounds: int
    versions: dict[str, str]
    figures: list[Figure]


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def load(suite):
    path = FOLDER / f"{suite}.json"
    if not path.exists():
        return None
    fields = json.loads(path.read_text())
    return Run(**fields | {"figures": [Figure(**figure) for figure in fields["figures"]]})


def store(suite, run, *, keep_others):
    """With `keep_others`, figures that were not measured again stay, if machine and size are the same."""
    old = load(suite)
    if keep_others and old and (old.machine, old.rows, old.rounds) == (run.machine, run.rows, run.rounds):
        figures = {figure.key: figure for figure in old.figures + run.figures}
        first = old.date.partition(" to ")[0] if len(figures) > len(run.figures) else run.date
        dates = " to ".join(sorted({first, run.date}))
        run = replace(run, date=dates, versions=old.versions | run.versions, figures=list(figures.values()))
    head = json.dumps({name: value for name, value in asdict(run).items() if name != "figures"})
    lines = ",\n".join(json.dumps(asdict(_rounded(figure)), ensure_ascii=False) for figure in run.figures)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{suite}.json").write_text(f'{head[:-1]}, "figures": [\n{lines}\n]}}\n')


def _rounded(figure):
    others = {name: float(f"{value:.6g}") for name, value in figure.others.items()}
    return replace(figure, ours=float(f"{figure.ours:.6g}"), others=others)
