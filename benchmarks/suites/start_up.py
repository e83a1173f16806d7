"""A new interpreter imports `storage_core`, or prints `lakehouse --help`, beside one that imports pyarrow.
The import includes `Catalog`, and so all that scans and commits. Bytecode is cached, as it is once installed.
"""

import os
import subprocess
import sys
from functools import partial

CASES = {
    "`import storage_core`": ["-c", "from storage_core import Catalog"],
    "`lakehouse --help`": ["-m", "lakehouse_assets.cli", "--help"],
}


def start(arguments, environment, lap):
    with lap.timed("start"):
        return subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, check=False
        ).returncode


def run(bench):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder())}
    for case in filter(bench.wants, CASES):
        contenders = {
            "ours": partial(start, CASES[case], environment),
            "pyarrow": partial(start, ["-c", "import pyarrow"], environment),
        }
        bench.record("start-up", case, bench.race(contenders, expected=0)["start"])
