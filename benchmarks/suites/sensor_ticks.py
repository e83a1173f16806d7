"""Every sensor with 500 tables and 100,000 source files: on its first tick, with nothing to do, with every
heartbeat due, and with a new file. Four fifths of the tables belong to one sync, and the rest are
computed from them or index them. A figure is the longest tick of one run, without the time that Dagster
takes to store a tick's events. Dagster allows 60 s.
"""

import json
import time
from unittest import mock

import dagster as dg

import lakehouse_assets as lh
from lakehouse_assets import cdc, index
from lakehouse_assets.common.positions import Seen
from lakehouse_assets.orchestration import run_history
from lakehouse_assets.orchestration.steps.ledger import WHOLE, Ledger, Write
from storage_core import Progress
from tests.support.changes import insert
from tests.support.project import Project


def build(project, tables, files):
    """Definitions whose tables are all current, made without Dagster's runs, which are not what is timed."""
    source, catalog, others = project.folder / "changes", project.catalog, tables // 10
    declared = {f"t{n}": lh.Table(primary_key="id") for n in range(tables - 2 * others)}
    source.mkdir()
    for n in range(files):
        (source / f"{n:06}.jsonl").write_text(insert(n, f"t{n % len(declared)}", v=n) + "\n")
    assert not any(
        result.error for result in cdc.sync(catalog, source, "ods", declared, engine="threads").values()
    )
    assets = [lh.cdc_sync("shop", source=source, database="ods", tables=declared)]
    for n in range(others):
        parent = catalog.table(f"ods.t{n}")
        assets.append(
            lh.table(key=f"dwd.t{n}", ins={"rows": parent.name}, code_version="1")(lambda rows: rows)
        )
        ledger = Ledger().after(Write((WHOLE,), {parent.name: Seen.latest(parent)}, "1"), None)
        progress = [Progress("asset", ledger.text(), None)]
        catalog.create_table(f"dwd.t{n}", parent.schema).write(parent.read(), progress=progress)
        assets.append(lh.lookup_index(f"idx.t{n}", table=parent.name, columns="v"))
        index.refresh(catalog, index.Index(f"idx.t{n}", parent.name, ("v",)))
    project.define(assets, lh.maintenance("upkeep", tags=lh.Tags()))
    return source


def time_ticks(project, longest):
    """A tick that runs out of its time budget leaves tables to the next, and on a slow machine each does."""
    for sensor in project.defs.sensors:
        for _ in range(10):
            with project.sensor_context(sensor.name) as context:
                start = time.perf_counter()
                result = sensor.evaluate_tick(context)
                longest[sensor.name] = max(longest.get(sensor.name, 0), time.perf_counter() - start)
            project.record(sensor.name, result)
            if not json.loads(project.cursors[sensor.name]).get("resume"):
                break


def run(bench):
    bench.uses("dagster")
    project, longest = Project(bench.folder()), {}
    project.instance = dg.DagsterInstance.local_temp(str(project.folder), {"telemetry": {"enabled": False}})
    source = build(project, max(bench.scaled(500), 10), bench.scaled(100_000))
    time_ticks(project, longest)
    project.run("upkeep_tag")
    time_ticks(project, longest)
    with mock.patch.object(run_history, "now", return_value=time.time() + 600):
        time_ticks(project, longest)
    (source / "new.jsonl").write_text(insert(0, "t0", v=0) + "\n")
    time_ticks(project, longest)
    for name, seconds in longest.items():
        bench.report("A sensor's longest tick", f"`{name}`", {"ours": seconds})
