"""Device profiles, read back with JAX's own reader."""

import fsspec
import jax
import pytest

from podserve.protos.errors import StartError
from podserve.worker.backend import profiler
from tests.support.server import wait_for


def event_names(data):
    planes = jax.profiler.ProfileData.from_serialized_xspace(data).planes
    return {event.name for plane in planes for line in plane.lines for event in line.events}


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_profile_holds_what_ran_between_its_start_and_its_stop(tmp_path, scheme):
    location, each = f"{scheme}{tmp_path}", profiler.Profiler()
    assert each.stop() is None
    each.start(location, "first")
    each.start(location, "ignored")
    jax.jit(lambda x: x @ x)(jax.numpy.ones((8, 8))).block_until_ready()
    assert each.stop().endswith(f"{location}/first")
    assert each.stop() is None
    (file,) = fsspec.open_files(f"{location}/*/plugins/profile/*/*.xplane.pb")
    with file as data:
        assert any("dot" in name for name in event_names(data.read()))


def test_a_forgotten_profile_stops_by_itself_and_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_SECONDS", 0.01)
    each = profiler.Profiler()
    each.start(str(tmp_path), "forgotten")
    wait_for(lambda: list(tmp_path.rglob("*.xplane.pb")), "the profile")
    assert each.stop().endswith("/forgotten")


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    each = profiler.Profiler()
    with pytest.raises(StartError, match=r"Cannot write the profile to .*/file/name"):
        each.start(str(tmp_path / "file"), "name")
    assert each.stop() is None
