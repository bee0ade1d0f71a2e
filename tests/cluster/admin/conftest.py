import shutil

import pytest
import pytest_asyncio

from tests.support.adapters import tiny_adapter
from tests.support.admin import admin_deployment
from tests.support.models import tiny_model


@pytest.fixture
def allowed(tmp_path):
    """A folder with a checkpoint and two adapters. The folder beside it has the same."""
    for name in ("allowed", "allowed-not"):
        shutil.copytree(tiny_model(), tmp_path / name / "checkpoint")
        shutil.copytree(tiny_adapter(tiny_model(), 1), tmp_path / name / "one")
        shutil.copytree(tiny_adapter(tiny_model(), 2), tmp_path / name / "two")
    return tmp_path / "allowed"


@pytest_asyncio.fixture
async def deployment(allowed):
    settings = {"enable_lora": True, "max_lora_rank": 8, "allowed_weights_path": str(allowed)}
    async with admin_deployment(tiny_model(), max_num_seqs=4, **settings) as deployment:
        yield deployment
