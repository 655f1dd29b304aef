"""A home with a history. Each test starts from the same copy of it."""

import pytest

from support.damage import Project
from support.kafka import Topic


@pytest.fixture(scope="module")
def topic():
    with Topic() as topic:
        yield topic


@pytest.fixture(scope="module")
def original(tmp_path_factory, topic):
    folder = tmp_path_factory.mktemp("recovery")
    project = Project.lived_in(folder / "my project", topic)
    return project.copy_to(folder / "saved"), project.folder, project.rows()


@pytest.fixture
def project(original):
    saved, place, _ = original
    return saved.copy_to(place)


@pytest.fixture
def rows(original):
    return original[2]
