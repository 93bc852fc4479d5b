"""One browser for all the tests of the report."""

import shutil

import pytest

from hybridrl.outputs.report import write_report
from tests.outputs.report.reading import BENCHMARK


# Not for the session: playwright keeps an event loop running, beside which no other can start.
@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    home = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": "/usr/bin:/bin"}
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=BENCHMARK["OFFLINE"], env=home)


@pytest.fixture
def opened(browser):
    """Open a file, or the report of runs. It must raise no error, and ask only for itself."""
    pages, faults = [], []

    def load(*paths, clock=False, **device):
        file = paths[0] if paths[0].is_file() else write_report(paths, None)
        pages.append(page := browser.new_page(**device))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda each: each.url != file.as_uri() and faults.append(each.url))
        if clock:
            page.clock.install()
        page.goto(file.as_uri())
        return page

    yield load
    for page in pages:
        page.close()
    assert faults == []
