import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# Otherwise Chromium calls its maker's hosts at every start.
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
PATIENCE_MS = 90_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def browser():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else ["chromium", "chromium-browser"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.fail(f"{names[0]} is not on PATH; install it, or name a browser in $CHROMIUM", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """Every test also fails on an uncaught error, or on anything that the page's policy had to block."""
    with browser.new_context(viewport={"width": 1100, "height": 720}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        yield page
        assert problems == []
