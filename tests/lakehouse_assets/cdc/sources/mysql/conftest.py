import pytest

from tests.support.mysql import Shop, running


def _shop(server):
    shop = Shop(server)
    yield shop
    shop.connection.close()


@pytest.fixture
def shop(mysql):
    yield from _shop(mysql)


@pytest.fixture
def shop8(mysql8):
    yield from _shop(mysql8)


@pytest.fixture(params=["shop8", "shop"], ids=["8", "9"])
def any_shop(request, mysql, mysql8):
    """A database on each release in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def spare(mysql8, tmp_path_factory):
    """A server that tests may restart, restore and reset."""
    with running(8, tmp_path_factory.mktemp("spare")) as server:
        yield server


@pytest.fixture
def spare_shop(spare):
    yield from _shop(spare)
