import pytest

from tests.support.ray_cluster import ray_cluster


@pytest.fixture(scope="module")
def cluster():
    """A head and one CPU node. Tests bring their own TPU hosts."""
    with ray_cluster() as cluster:
        cluster.cpu_node = cluster.add_cpu_node()
        yield cluster
