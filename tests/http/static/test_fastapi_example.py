"""``examples/fastapi_app.py``, with the real model and a real browser."""

import sys

from playwright.sync_api import expect

from tests import ROOT
from tests.servers import running_process


def test_the_reply_streams_into_the_page(page):
    command = [sys.executable, ROOT / "examples/fastapi_app.py", "0"]
    with running_process(command, ready=r"running on http://[^ ]+:(\d+)") as server:
        page.goto(server.url)
        page.get_by_label("Question").fill("What is the capital of France?")
        page.get_by_role("button").click()
        expect(page.locator("#reply")).to_contain_text("Paris", timeout=60_000)
        page.goto("about:blank")
        assert "Traceback" not in server.log
