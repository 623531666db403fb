import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.static.chat_page import ChatPage

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    """Playwright keeps an asyncio loop on this thread, so it must not outlive these tests."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium,
            ignore_default_args=["--disable-back-forward-cache"],  # People's browsers have one.
        )


@pytest.fixture
def page(browser):
    """A tab that fails its test on a script error, a CSP violation or an outside request."""
    faults = []

    def check_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(request.url)

    def check_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.on("request", check_request)
        context.on("console", check_message)
        context.on("weberror", lambda error: faults.append(error.error))
        yield context.new_page()
    assert faults == []


@pytest.fixture
def chat(real_server, page):
    return ChatPage(page).open(real_server.url)
