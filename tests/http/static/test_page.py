import re

import pytest
from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage, event
from tests.servers import eventually, running_server

HOSTILE = (
    "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> "
    "[click](javascript:window.ran=1) <a href='javascript:window.ran=1'>here</a>"
)


def sent_by(chat, action):
    with chat.page.expect_request("**/streams") as request:
        action()
    chat.wait_for_end()
    return request.value.post_data_json


def test_a_chat_sends_its_settings_and_history_and_reports_cached_tokens(chat):
    chat.configure({"System prompt": "Be brief.", "Temperature": 0, "Top-p": "", "Max tokens": 12})
    chat.page.reload()  # Settings are kept.
    chat.ask("What is the capital of France?")
    expect(chat.reply).to_contain_text("Paris")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": chat.copy(chat.turn)},
        {"role": "user", "content": "And of Italy?"},
    ]
    expected = {"messages": messages, "temperature": 0, "max_tokens": 12}
    assert sent_by(chat, lambda: chat.send("And of Italy?")) == expected
    expect(chat.turn).to_contain_text(re.compile(r"\d tokens/s · [1-9]\d+ of \d+ prompt tokens"))

    assert sent_by(chat, lambda: chat.press("Regenerate")) == expected
    expect(chat.page.locator(".turn")).to_have_count(2)

    chat.press("New chat")
    assert sent_by(chat, lambda: chat.send("And of Italy?"))["messages"] == messages[::3]


def test_html_and_script_links_stay_text(chat):
    chat.script_reply(HOSTILE)
    chat.ask(HOSTILE)
    for part in chat.turn.locator(".question"), chat.reply.locator("p"):
        expect(part).to_have_text(HOSTILE)
        expect(part.locator("*")).to_have_count(0)
    assert chat.page.evaluate("window.ran") is None


def test_reasoning_is_shown_apart_and_stays_text(chat):
    usage = {
        "prompt_tokens": 1,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    events = [("reasoning", {"text": HOSTILE}), ("message", {"text": "Yes."})]
    body = "".join(
        event(*each) for each in [*events, ("done", {"finish_reason": "stop", "usage": usage})]
    )
    chat.page.route(
        "**/streams/*", lambda route: route.fulfill(content_type="text/event-stream", body=body)
    )
    chat.ask("Hi")
    expect(chat.turn.locator(".reasoning p")).to_have_text(HOSTILE)
    expect(chat.reply).to_have_text("Yes.")


def test_the_policy_refuses_html_from_a_string(real_server, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(real_server.url)
        attempt = "try { document.body.innerHTML = '<b>' } catch (error) { error.message }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_code_has_its_own_copy_button(chat):
    chat.script_reply("Run:\n```sh\necho '<b>'\n\n  ls\n```\nDone.")
    chat.ask("How?")
    assert chat.copy(chat.reply.locator("figure")) == "echo '<b>'\n\n  ls"


def test_a_refused_key_leads_to_the_field_and_the_right_one_works(tiny_checkpoint, page):
    with running_server(tiny_checkpoint, api_key="sesame") as server:
        chat = ChatPage(page).open(server.url)
        expect(page.get_by_text("This server needs an API key.")).to_be_visible()
        chat.configure({"Max tokens": 4, "API key": "wrong"})
        expect(page.get_by_text("The server refused this API key.")).to_be_visible()
        chat.ask("Hi")
        expect(page.get_by_label("API key", exact=True)).to_be_focused()

        page.keyboard.type("sesame")
        page.keyboard.press("Enter")
        chat.press("Try again")
        expect(chat.turn).to_contain_text("4 tokens")
        expect(page.locator("#completed")).to_have_text("1")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")

    expect(page.locator("#pool-notice")).to_contain_text("be reached")
    chat.ask("Anyone there?")
    expect(chat.turn.get_by_role("alert")).to_contain_text("be reached")


def test_a_message_beyond_the_context_is_explained_and_left_out_of_later_turns(chat):
    chat.configure({"Max tokens": 1})
    chat.ask("word " * 9000)
    expect(chat.turn.get_by_role("alert")).to_contain_text("maximum context length is 8192")
    assert sent_by(chat, lambda: chat.send("Hi"))["messages"] == [{"role": "user", "content": "Hi"}]


def test_a_failure_keeps_the_text_so_far(chat):
    chat.script_reply("42", event("failed", {"error": {"message": "<b>it broke", "code": "x"}}))
    chat.ask("Hi")
    expect(chat.reply).to_have_text("42")
    expect(chat.turn.get_by_role("alert")).to_have_text("<b>it broke")


def test_a_stream_shows_that_it_is_reconnecting_and_then_that_it_is_gone(chat):
    answer = {"status": 200, "content_type": "text/event-stream", "body": "retry: 300\n\n"}
    chat.page.route("**/streams/*", lambda route: route.fulfill(**answer))
    chat.send("Hi")
    expect(chat.turn).to_contain_text("Reconnecting")
    answer["status"] = 404
    expect(chat.turn.get_by_role("alert")).to_contain_text("The connection was lost")


@pytest.mark.parametrize(("leased", "num_cells"), [(5, 5), (161, 81), (20_000, 157)])
def test_leased_blocks_can_be_seen_in_a_large_pool(real_server, page, leased, num_cells):
    blocks = {"total": 30_000, "leased": leased, "cached": 9_000, "free": 21_000 - leased}
    stats = real_server.stats() | {"blocks": blocks}
    page.route("**/stats", lambda route: route.fulfill(json=stats))
    page.goto(real_server.url)
    expect(page.locator("#cells .leased")).to_have_count(num_cells)


def test_a_hidden_tab_does_not_poll(real_server, page):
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
    expect(ChatPage(page).open(real_server.url).leased).to_have_text("0")
    num_calls = page.evaluate(set_hidden, True)
    page.clock.run_for(5_000)
    assert page.evaluate("numCalls") == num_calls
    page.evaluate(set_hidden, False)
    eventually(lambda: page.evaluate("numCalls") > num_calls)


def test_nothing_overflows_at_phone_width_and_the_pool_stays_in_sight(chat):
    chat.page.set_viewport_size({"width": 320, "height": 640})
    overflowing = """() => [...document.querySelectorAll("html, #scroller, #pool, dialog")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.localName)"""
    assert chat.page.evaluate(overflowing) == []
    word = "w" * 120
    chat.script_reply(
        f"{word}\n\n| a | b |\n|-|-|\n| {word} | c |\n\n```\n{word}\n```" + "\n- x" * 30
    )
    chat.ask(word)
    assert chat.page.evaluate(overflowing) == []
    for part in chat.leased, chat.turn.locator("footer"), chat.page.locator("#send"):
        expect(part).to_be_in_viewport()
    chat.press("Settings")
    assert chat.page.evaluate(overflowing) == []


def test_the_page_follows_the_colour_scheme(chat):
    def brightness(scheme):
        chat.page.emulate_media(color_scheme=scheme)
        colour = chat.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert brightness("dark") < 64 < 192 < brightness("light")
