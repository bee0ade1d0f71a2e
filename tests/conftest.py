"""One process at a time can hold a TPU, so on a TPU host only the `reference` tests get it."""

import os

from podserve.cluster.tpus import IGNORE_LOCAL_CHIPS


def pytest_configure(config):
    if config.getoption("markexpr") != "reference":
        os.environ[IGNORE_LOCAL_CHIPS] = "1"
