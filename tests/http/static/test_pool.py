"""The live view of the server."""

import attrs
import pytest
from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage
from tests.servers import eventually


@pytest.mark.parametrize(("leased", "num_cells"), [(5, 5), (161, 81), (20_000, 157)])
def test_leased_blocks_can_be_seen_in_a_large_pool(server, page, leased, num_cells):
    blocks = {"total": 30_000, "leased": leased, "cached": 9_000, "free": 21_000 - leased}
    stats = attrs.asdict(server.statistics()) | {"blocks": blocks}
    page.route("**/stats", lambda route: route.fulfill(json=stats))
    page.goto(server.url)
    expect(page.locator("#cells .leased")).to_have_count(num_cells)


def test_a_hidden_tab_does_not_poll(server, page):
    page.clock.install()
    page.add_init_script("""
        Object.defineProperty(document, "hidden", { value: false, writable: true });
        const original = fetch;
        window.numCalls = 0;
        window.fetch = (...args) => (numCalls++, original(...args));
    """)
    set_hidden = """(hidden) => {
        document.hidden = hidden;
        document.dispatchEvent(new Event("visibilitychange"));
        return numCalls;
    }"""
    expect(ChatPage(page).open(server.url).leased).to_have_text("0")
    num_calls = page.evaluate(set_hidden, True)
    page.clock.run_for(5_000)
    assert page.evaluate("numCalls") == num_calls
    page.evaluate(set_hidden, False)
    eventually(lambda: page.evaluate("numCalls") > num_calls)
