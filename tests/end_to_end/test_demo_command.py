"""What `lakehouse demo` refuses, and the project as `workspace.yaml` loads it."""

import os
import socket
import subprocess
import sys

import pytest

from lakehouse_assets.cli import main
from lakehouse_assets.demo import data
from storage_core import Catalog
from storage_core.files.locations import open_store
from tests.end_to_end.deployment import ROOT, environment


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("Dagster was started"))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["demo", "--dir", str(tmp_path / "demo"), *map(str, arguments)])
        assert stop.value.code
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("flags", [[], ["--ui"]])
def test_missing_java_gets_one_sentence(refusal, monkeypatch, tmp_path, flags):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    (line,) = refusal(*flags).splitlines()
    assert "needs Java 17" in line
    assert not any(tmp_path.iterdir())


def test_the_missing_extra_gets_one_sentence(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(data, "find_spec", lambda name: None)
    (line,) = refusal().splitlines()
    assert ".[demo]" in line
    assert not any(tmp_path.iterdir())


def test_a_warehouse_of_someone_elses_is_left_alone(refusal, tmp_path):
    (tmp_path / "demo/warehouse/ods.db").mkdir(parents=True)
    assert "warehouse exists and is not the demo's" in refusal()
    assert [path.name for path in tmp_path.rglob("*")] == ["demo", "warehouse", "ods.db"]


@pytest.mark.parametrize("where", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_a_given_warehouse_must_be_empty_or_the_demo_s(refusal, tmp_path, request, monkeypatch, where):
    warehouse = str(tmp_path / "theirs")
    if where == "s3":
        minio = request.getfixturevalue("minio")
        warehouse = f"{minio.new_bucket()}/theirs"
        for name, value in minio.environment.items():
            monkeypatch.setenv(name, value)
    Catalog(warehouse).create_table("ods.flights", "id INT")
    assert "theirs holds files, and is not the demo's" in refusal("--warehouse", warehouse)
    assert open_store(warehouse).names(warehouse) == ["ods.db"]
    assert not (tmp_path / "demo").exists()


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("spark://127.0.0.1:{port}", "Nothing answers at spark://127.0.0.1:{port}: "),
        ("sc://127.0.0.1:{port}/;use_ssl=true", "Nothing answers at sc://127.0.0.1:{port}: "),
        ("sc://127.0.0.1:{port}/;token=hunter2", "Give it as SPARK_CONNECT_AUTHENTICATE_TOKEN"),
        ("spark://127.0.0.1", "as spark://host:port"),
    ],
)
def test_a_spark_that_cannot_be_used_is_named_at_once(refusal, tmp_path, url, complaint):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        (line,) = refusal("--spark", url.format(port=port)).splitlines()
    assert complaint.format(port=port) in line
    assert "hunter2" not in line
    assert not any(tmp_path.iterdir())


def test_a_file_is_no_folder(refusal, tmp_path):
    (tmp_path / "demo").write_text("mine")
    assert "name another folder with --dir" in refusal()
    assert (tmp_path / "demo").read_text() == "mine"


def test_a_busy_port_is_named(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} cannot be used (address already in use)" in refusal("--ui", "--port", port)


@pytest.mark.parametrize("flags", [["--ui", "--feed"], ["--port", "3001"], ["--feed", "--spark", "local"]])
def test_options_that_would_be_ignored_are_refused(refusal, flags):
    assert "--ui" in refusal(*flags)


def test_the_workspace_loads_with_no_jvm_and_no_writes(tmp_path):
    command = [sys.executable, "-m", "dagster", "definitions", "validate", "-w", ROOT / "workspace.yaml"]
    env = environment(JAVA_HOME=os.devnull)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "flights" in done.stdout + done.stderr
    assert not any(tmp_path.iterdir())
