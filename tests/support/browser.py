"""The machine's own Chromium, driven by Playwright, which downloads and reports nothing."""

import contextlib
import shutil

import pytest

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    # Some of its services look up Google's hosts in spite of the flags above.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="run `make test-browser`")
    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=_FLAGS) as browser,
    ):
        yield browser
