import pytest


@pytest.fixture
def made(mongodb):
    return mongodb.new_database()


@pytest.fixture
def shop(made):
    return made[0]


@pytest.fixture
def url(made):
    return made[1]
