"""However a reply's connection ends, nothing stays leased and no text is lost."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.http.static.chat_page import STORY, ChatPage
from tests.http.static.proxy import EVENTS_BEFORE_CUT, cutting_proxy
from tests.servers import eventually

WAYS_OUT = {
    "stop": lambda chat: chat.press("Stop"),
    "escape": lambda chat: chat.page.keyboard.press("Escape"),
    "new chat": lambda chat: chat.press("New chat"),
    "close the tab": lambda chat: chat.page.close(),
    "navigate away": lambda chat: chat.page.goto(f"{chat.page.url}health"),
    "reload": lambda chat: chat.page.reload(),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_leaving_cancels_the_request_and_leaves_nothing_leased(chat, real_server, way):
    before = real_server.stats()["requests"]
    chat.start_endless_reply()
    WAYS_OUT[way](chat)
    after = real_server.wait_until_idle()["requests"]
    assert after == before | {"cancelled": before["cancelled"] + 1}


def test_text_streams_in_and_stop_shows_the_blocks_coming_back(chat):
    chat.start_endless_reply()
    so_far = chat.reply.text_content()
    eventually(lambda: len(chat.reply.text_content()) > len(so_far))
    expect(chat.page.locator("#running")).to_have_text("1")
    expect(chat.page.locator("#cells .leased")).not_to_have_count(0)

    chat.press("Stop")
    expect(chat.turn).to_contain_text("Stopped")
    expect(chat.reply).not_to_be_empty()
    expect(chat.leased).to_have_text("0")
    expect(chat.page.locator("#cells .leased")).to_have_count(0)
    expect(chat.page.locator("#cells .cached")).not_to_have_count(0)
    expect(chat.page.get_by_label("Message", exact=True)).to_be_focused()


def test_a_page_kept_for_the_back_button_has_stopped_its_reply(chat, real_server):
    chat.start_endless_reply()
    chat.page.goto(f"{real_server.url}/health")
    real_server.wait_until_idle()
    chat.page.go_back(wait_until="commit")
    expect(chat.turn).to_contain_text("Stopped")
    expect(chat.leased).to_have_text("0")


def test_a_seeded_reply_survives_cut_connections_with_nothing_lost_or_repeated(real_server, page):
    body = {"messages": [{"role": "user", "content": STORY}], "seed": 7, "max_tokens": 48}
    body |= {"temperature": 0.7, "top_p": 0.9}
    whole = httpx.post(f"{real_server.url}/v1/chat/completions", json=body, timeout=60).json()

    with cutting_proxy(real_server.port, cuts=4) as proxy:
        chat = ChatPage(page).open(proxy.url)
        chat.configure({"Seed": 7, "Max tokens": 48, "Temperature": 0.7, "Top-p": 0.9})
        chat.ask(STORY)
        assert chat.copy(chat.turn.locator("footer")) == whole["choices"][0]["message"]["content"]
    expect(chat.turn).to_contain_text(f"{whole['usage']['completion_tokens']} tokens")
    assert proxy.cuts_left == 0
    assert len(set(proxy.resumed_from)) == 4
    assert 0 < proxy.resumed_from[0] <= EVENTS_BEFORE_CUT
