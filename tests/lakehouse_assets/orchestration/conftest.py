import pytest

from tests.support.changes import Feed
from tests.support.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def feed(project):
    return Feed(project.catalog, project.folder / "changes")


@pytest.fixture
def later(monkeypatch):
    """Move the sensors' clock forward."""
    from lakehouse_assets.orchestration import run_history

    real = run_history.now

    def move(**span):
        from datetime import timedelta

        monkeypatch.setattr(run_history, "now", lambda: real() + timedelta(**span).total_seconds())

    return move
