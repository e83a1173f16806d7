"""Random events at a real database, after which every mirror equals its source or is stopped."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from decimal import Decimal

from lakehouse_assets import cdc


class RandomSource(ABC):
    """A database on a private server. Whatever its steps choose, they choose with `self.rng`."""

    url: str

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)

    @abstractmethod
    def steps(self):
        """How often a run takes each step, as `{self.insert: 20, self.restore: 1}`. The order is random.

        A step may return a text that says what it did, which a failure shows.
        """

    @abstractmethod
    def source_rows(self):
        """Each source table's rows as dicts, read by the database's own client, under its mirror's name."""

    def mirror_rows(self, table, columns):
        """A mirror's rows, to compare with the source's, which have these columns. It may have more."""
        return [{name: row.get(name) for name in columns} for row in table.read().to_pylist()]


def drive(catalog, source, *, most_stopped=0.25):
    """Take the steps in rounds of one to six, with a sync by default settings and a comparison after each.

    A table that has stopped is reloaded in some later round, as its operator would do. Returns the story.
    """
    rng, story, outcomes, stopped = source.rng, [f"seed {source.seed}"], Counter(), set()
    steps = [step for step, times in source.steps().items() for _ in range(times)]
    rng.shuffle(steps)
    try:
        while True:
            reload = [name for name in sorted(stopped) if rng.random() < 0.5]
            story.append(f"sync, reloading {reload}" if reload else "sync")
            results = cdc.sync(catalog, source.url, "ods", {}, discover=True, reload=reload)
            stopped = set()
            for name, expected in source.source_rows().items():
                assert name in results, f"{name} was not discovered"
                if error := results[name].error:
                    story.append(f"  {name} is stopped: {error}")
                    stopped.add(name)
                else:
                    story += [f"  {name}: {warning}" for warning in results[name].warnings]
                    _assert_equal(catalog.table(f"ods.{name}"), source, expected)
                outcomes[name in stopped] += 1
            if not steps:
                break
            for _ in range(min(rng.randint(1, 6), len(steps))):
                story.append((step := steps.pop()).__name__)
                story[-1] += f": {told}" if isinstance(told := step(), str) else ""
        assert outcomes[False], "nothing was compared"
        assert outcomes[True] <= most_stopped * outcomes.total(), "too many tables were stopped"
    except BaseException as error:
        error.add_note("\n".join(story))
        raise
    return story


def _assert_equal(table, source, expected):
    columns = list(dict.fromkeys(name for row in expected for name in row))
    found, wanted = (Counter(map(_comparable, it)) for it in (source.mirror_rows(table, columns), expected))
    extra, missing = list((found - wanted).elements()), list((wanted - found).elements())
    assert found == wanted, f"{table.name} has {extra[:3]}, and lacks {missing[:3]}"


def _comparable(value):
    """A hashable value. Numbers are equal across their types, NaN equals NaN, and True is not 1."""
    if isinstance(value, dict):
        return tuple(sorted((name, _comparable(it)) for name, it in value.items() if it is not None))
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, bool) or (isinstance(value, float | Decimal) and Decimal(value).is_nan()):
        return (str(value).lower(),)
    return value
