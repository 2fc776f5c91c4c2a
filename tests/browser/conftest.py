import contextlib
import os
import re
import shutil

import pytest

from tests.browser.lab import Lab, Server

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Jupyter Notebook 7.7 throws this from its own code on every start, with or without the extension.
NOTEBOOK_7_FAULT = re.compile(r"TypeError: .*\(reading 'schema'\)\s+at \S+/static/notebook/notebook_core")
# And ipywidgets this one, soon after any notebook is opened with no kernel.
IPYWIDGETS_FAULT = re.compile(r"TypeError: .*\(reading 'kernel'\)\s+at .*/@jupyter-widgets/jupyterlab-manager/")


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright")
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip(f"no browser: found none of {', '.join(names)} (install Chromium, or set CHROMIUM to its path)")
    playwright.expect.set_options(timeout=90_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


class Witness:
    """A page, and all that went wrong in it: errors, and requests for anything but `allowed`."""

    def __init__(self, browser, allowed):
        self.page = browser.new_page(viewport={"width": 1400, "height": 1000})
        self.page.set_default_timeout(90_000)
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        own = (allowed, "blob:", "data:")
        self.page.on("request", lambda request: request.url.startswith(own) or self.faults.append(request.url))

    @contextlib.contextmanager
    def watching(self):
        yield self.page
        faults, self.faults = self.faults, []
        assert [fault for fault in faults if not (NOTEBOOK_7_FAULT.match(fault) or IPYWIDGETS_FAULT.match(fault))] == []


@pytest.fixture
def page(browser, tmp_path):
    """For files under `tmp_path`."""
    with Witness(browser, tmp_path.as_uri()).watching() as page:
        yield page
        page.close()


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    pytest.importorskip("jupyterlab", reason="browser tests need JupyterLab")
    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.stop()


@pytest.fixture
def served_page(browser, server):
    with Witness(browser, server.url).watching() as page:
        yield page
        page.close()


@pytest.fixture(scope="module")
def running_lab(browser, server):
    witness = Witness(browser, server.url)
    lab = Lab(witness.page, server)
    lab.start()
    yield lab, witness
    witness.page.close()


@pytest.fixture
def lab(running_lab):
    lab, witness = running_lab
    with witness.watching():
        yield lab
