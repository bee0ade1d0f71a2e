"""The number of ingress replicas follows the size of the deployment."""

import pytest

from podserve.cluster.config.ingresses import ingress_replicas
from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings

ONE_CHIP_EACH = {"tpu": "v6e-8", "tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("given", "slices", "expected"),
    [
        ({"device": "cpu", "replicas": 64}, 1, 1),
        ({"tpu": "v6e-8"}, 1, 1),
        ({"tpu": "v6e-8", "replicas": 9}, 1, 3),
        ({"tpu": "v6e-8", "replicas": 9, "ingress_replicas": 2}, 1, 2),
        ({"tpu": "v6e-8", "max_replicas": 6, "max_num_seqs": 256}, 1, 3),
        (ONE_CHIP_EACH | {"replicas": "auto"}, 3, 6),
        (ONE_CHIP_EACH | {"replicas": 500}, 1, 16),
    ],
)
def test_there_is_one_for_every_512_sequences_on_tpus(given, slices, expected):
    settings = parse_settings(given)
    assert ingress_replicas(settings, make_parallel_config(settings), slices) == expected
