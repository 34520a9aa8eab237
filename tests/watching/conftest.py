import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page():
    """A tab that fails its test on a script error, and on a request to another host."""
    program = shutil.which("chromium")
    assert program, "chromium is not installed"
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])
        page = browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda said: "Security Policy" in said.text and problems.append(said))
        own = ("http://127.0.0.1:", "https://127.0.0.1:", "file:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        yield page
        browser.close()
    assert problems == []
