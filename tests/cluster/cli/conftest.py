import logging
import shlex
import sys
from types import SimpleNamespace

import pytest

from podserve.cluster.cli.flags import engine_flags
from podserve.cluster.cli.main import main
from podserve.cluster.config.parsing import logger
from podserve.cluster.config.settings import Settings


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the settings that `podserve serve` would get, or else what it printed."""
    received = []

    @engine_flags
    def serve(settings: Settings) -> None:
        received.append(settings)

    monkeypatch.setitem(sys.modules, "podserve.cluster.cli.serve", SimpleNamespace(serve=serve))

    def run(line, lines=1):
        with pytest.raises(SystemExit) as end:
            main(["serve", *shlex.split(line)])
        if end.value.code == 0:
            return received.pop()
        assert end.value.code == 1
        message = capsys.readouterr().err
        assert message.count("\n") == lines, message
        return message

    return run


@pytest.fixture
def notices(monkeypatch):
    """What reading the settings has logged, however other tests have routed the logs."""
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    return logged
