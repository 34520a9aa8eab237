import pytest

from sites.hospital import Federation


@pytest.fixture
def federation(sandbox):
    return Federation(sandbox)
