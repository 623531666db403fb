"""The examples that need a browser."""

import sys

import httpx
from playwright.sync_api import expect

from tests.checkpoints import REAL_MODEL
from tests.http.static.chat_page import ChatPage
from tests.servers import eventually, running_process, running_server
from tests.test_examples import EXAMPLES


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


def test_the_event_source_page_streams_from_another_origin(page, tmp_path):
    command = [sys.executable, "-u", "-m", "http.server", 0, "--bind", "127.0.0.1", "-d", tmp_path]
    with (
        running_process(command, ready=r"port (\d+) ") as site,
        running_server(REAL_MODEL, "--cors-origin", site.url) as server,
    ):
        html = (EXAMPLES / "event_source.html").read_text()
        (tmp_path / "index.html").write_text(html.replace("http://127.0.0.1:8000", server.url))
        page.goto(site.url)
        expect(page.locator("#reply")).to_contain_text("The capital of France is Paris.")
