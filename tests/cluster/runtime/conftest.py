import pytest

from tests.support.ray_cluster import ray_cluster


@pytest.fixture(scope="session")
def cluster():
    """A head and one CPU node. Each module brings its own TPU hosts, and takes them away."""
    with ray_cluster() as cluster:
        cluster.cpu_node = cluster.add_cpu_node()
        yield cluster
