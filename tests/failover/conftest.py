from concurrent.futures import ThreadPoolExecutor

import pytest

from failover.replicas import Replicas


@pytest.fixture
def replicas(postgres_url, sandbox, bucket):
    return Replicas(sandbox, postgres_url, bucket)


@pytest.fixture
def meanwhile():
    """Makes a call in the background, and returns its future."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)
