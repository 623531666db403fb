"""The examples that need a browser."""

import sys
from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage
from tests.http.static.fake_server import running_fake_server
from tests.servers import eventually, running_process
from tests.test_examples import EXAMPLES

DEFAULT_URL = "http://127.0.0.1:8000"


def test_the_mounted_app_serves_streams_and_cancels_under_its_prefix(page):
    with running_process([sys.executable, EXAMPLES / "mount.py", "0"]) as site:
        with httpx.Client(base_url=site.url, timeout=60) as client:
            assert "Paris" in client.get("/capital/France").json()["answer"]
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            url = client.post("/llm/streams", json=body).json()["url"]
            assert url.startswith("/llm/streams/")
            assert "event: done" in client.get(url).text

            ChatPage(page).open(f"{site.url}/llm/").start_endless_reply()
            page.close()
            eventually(lambda: client.get("/llm/stats").json()["requests"]["cancelled"] == 1)
            assert client.get("/llm/stats").json()["blocks"]["leased"] == 0
        assert "Traceback" not in site.log


def test_the_event_source_page_says_what_is_wrong_and_streams_from_another_origin(
    page, server, tmp_path
):
    def open_for(url):
        html = (EXAMPLES / "event_source.html").read_text()
        (tmp_path / f"{urlsplit(url).port}.html").write_text(html.replace(DEFAULT_URL, url))
        page.goto(f"{site.url}/{urlsplit(url).port}.html")

    command = [sys.executable, "-u", "-m", "http.server", 0, "--bind", "127.0.0.1", "-d", tmp_path]
    problem = page.get_by_role("alert")
    with running_process(command, ready=r"port (\d+) ") as site:
        open_for(server.url)
        expect(problem).to_contain_text(f"Start it with --cors-origin {site.url}")

        with running_fake_server(access={"cors_origin": site.url, "api_key": "sesame"}) as locked:
            open_for(locked.url)
            expect(problem).to_have_text("This server needs an API key.")
            for key, complaint in [("wrong", "The server refused this API key."), ("sesame", "")]:
                page.get_by_label("API key").fill(key)
                page.get_by_role("button", name="Ask").click()
                expect(problem).to_have_text(complaint)
            expect(page.locator("#reply")).to_have_text("Yes.")

        page.get_by_role("button", name="Ask").click()
        expect(problem).to_have_text(f"No server answers at {locked.url}.")
        expect(page.locator("#reply")).to_have_text("Yes.")
