import contextlib

import pytest

from deploy.docker import Engine
from deploy.images import Images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A module that uses them joins the xdist group `deploy`, so that they are built only once."""
    with contextlib.closing(Images(tmp_path_factory.mktemp("images"))) as images:
        yield images


@pytest.fixture
def engine(sandbox, images):
    return sandbox.closing(Engine(sandbox))
