"""However a reply's connection ends, nothing stays leased and no text is lost."""

from urllib.parse import urljoin

import attrs
import httpx
import pytest
from playwright.sync_api import expect

from tests.http.static.chat_page import STORY, ChatPage
from tests.http.static.proxy import EVENTS_BEFORE_CUT, cutting_proxy
from tests.servers import eventually

WAYS_OUT = {
    "stop": lambda chat: chat.press("Stop"),
    "escape": lambda chat: chat.page.keyboard.press("Escape"),
    "delete the chat": lambda chat: chat.act_on(STORY, "Delete"),
    "close the tab": lambda chat: chat.page.close(),
    "navigate away": lambda chat: chat.page.goto(urljoin(chat.page.url, "health")),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_leaving_cancels_the_request_and_leaves_nothing_leased(chat, server, way):
    before = server.statistics().requests
    server.say("Once upon a time", hold_after=4)
    chat.send(STORY)
    expect(chat.reply).to_have_text("Once")
    WAYS_OUT[way](chat)
    expected = attrs.evolve(before, cancelled=before.cancelled + 1)
    eventually(lambda: server.statistics().requests == expected)
    assert server.statistics().blocks.leased == 0


def test_text_streams_in_and_stop_shows_the_blocks_coming_back(real_chat):
    chat = real_chat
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
    expect(chat.message).to_be_focused()


def test_a_page_kept_for_the_back_button_stops_its_reply_and_then_picks_it_up(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.send(STORY)
    expect(chat.reply).to_have_text("Once")
    chat.page.goto(f"{server.url}/health")
    eventually(lambda: server.statistics().blocks.leased == 0)
    server.release()
    chat.page.go_back(wait_until="commit")
    expect(chat.reply).to_have_text("Once upon a time")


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
