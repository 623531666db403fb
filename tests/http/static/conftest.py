import functools
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.static.chat_page import ChatPage
from tests.http.static.fake_server import running_fake_server
from tests.servers import eventually

expect.set_options(timeout=30_000)

CHROMIUM_OPTIONS = {
    "permissions": ["clipboard-read", "clipboard-write"],
    "reduced_motion": "reduce",  # Without a GPU, animations take time from the tests.
}


def find(program):
    path = shutil.which(program)
    assert path, f"these tests need {program} on PATH"
    return path


@pytest.fixture(scope="package")
def launch():
    """Playwright keeps an asyncio loop on this thread, so it must not outlive these tests."""

    @functools.cache
    def launch(name):
        if name == "firefox":  # This channel drives a stock Firefox, through WebDriver BiDi.
            firefox = find("firefox-esr")
            return playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        return playwright.chromium.launch(
            executable_path=find("chromium"),
            ignore_default_args=["--disable-back-forward-cache"],  # People's browsers have one.
        )

    with sync_playwright() as playwright:
        yield launch


@pytest.fixture
def browser(launch, request):
    """Chromium, unless the test is marked with `in_both_browsers`."""
    return launch(getattr(request, "param", "chromium"))


@pytest.fixture
def page(browser):
    """A tab that fails its test on a script error, a CSP violation or an outside request."""
    faults = []

    def check_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):  # A data: URL has none.
            faults.append(request.url)

    def check_message(message):
        is_about_a_request = "Failed to load resource" in message.text or "CORS" in message.text
        if message.type == "error" and not is_about_a_request:
            faults.append(message.text)

    is_chromium = browser.browser_type.name == "chromium"
    with browser.new_context(**CHROMIUM_OPTIONS if is_chromium else {}) as context:
        context.on("request", check_request)
        context.on("console", check_message)
        context.on("weberror", lambda error: faults.append(error.error))
        yield context.new_page()
    assert faults == []


@pytest.fixture(scope="package")
def _server():
    with running_fake_server() as server:
        yield server


@pytest.fixture
def server(_server):
    """A server on the fake model, which answers "Yes." until it is told otherwise."""
    _server.say("Yes.")
    yield _server
    _server.release()
    eventually(lambda: _server.statistics().blocks.leased == 0)


@pytest.fixture
def chat(server, page):
    return ChatPage(page).open(server.url)


@pytest.fixture
def real_chat(real_server, page):
    return ChatPage(page).open(real_server.url)
