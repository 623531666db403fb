"""Whatever goes wrong, the page names the cause and loses nothing."""

import signal

from playwright.sync_api import expect

from tests.checkpoints import REAL_MODEL
from tests.http.static.chat_page import ChatPage, event
from tests.http.static.fake_server import running_fake_server
from tests.servers import running_server


def test_a_message_that_is_too_long_is_called_that_and_stays_in_the_box(chat, server):
    text = "word " * 10_000
    chat.send(text)
    expect(chat.problem).to_contain_text("This message is too long for the model. Shorten it")
    expect(chat.problem).to_contain_text("16384 tokens")
    expect(chat.problem).not_to_contain_text("new chat")
    assert chat.message.input_value() == text
    expect(chat.titles).to_have_count(0)

    chat.ask("a" * 9000)
    expect(chat.problem).to_be_hidden()
    chat.send("b" * 9000)
    expect(chat.problem).to_contain_text("too long for the room that is left in this chat")
    chat.press("Move it to a new chat")
    expect(chat.questions).to_have_count(0)
    chat.press("Send")
    expect(chat.reply).to_have_text("Yes.")
    assert server.prompt == f"<user>{'b' * 9000}<assistant>"


def test_a_reply_that_has_no_room_to_go_on_is_not_blamed_on_a_message(chat, server):
    server.say("a" * 1000)
    chat.ask("b" * 16_300)
    chat.press("Continue")
    expect(chat.problem).to_contain_text("This chat is too long for the model to go on.")


def test_a_refused_key_is_called_that_and_the_right_one_works(page):
    with running_fake_server(access={"api_key": "sesame"}) as server:
        chat = ChatPage(page).open(server.url)
        expect(page.locator("#pool-notice")).to_have_text("This server needs an API key.")
        chat.configure({"API key": "wrong"})
        page.set_viewport_size({"width": 375, "height": 500})  # The dialog is taller.
        chat.send("Hi")
        reason = page.get_by_role("dialog").get_by_text("The server refused this API key.")
        expect(reason).to_be_in_viewport()
        expect(chat.field("API key")).to_be_focused()

        page.keyboard.type("sesame")
        page.keyboard.press("Enter")
        chat.press("Send")
        expect(chat.reply).to_have_text("Yes.")
        expect(page.locator("#completed")).to_have_text("1")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_ctrl_c_is_told_in_plain_words_and_then_no_reply_or_message_is_lost(page):
    with running_server(REAL_MODEL, "--memory-budget", "2GiB") as server:
        chat = ChatPage(page).open(server.url)
        chat.start_endless_reply()
        server.process.send_signal(signal.SIGINT)
        expect(chat.turn.get_by_role("alert")).to_have_text("The server was stopped.")
    expect(page.locator("#pool-notice")).to_contain_text("be reached")
    expect(page.locator("#pool dd")).to_have_text(["\N{EN DASH}"] * 7)
    expect(page.locator("#cells .leased, #cells .cached")).to_have_count(0)
    expect(page.locator("#memory-text")).to_be_empty()

    so_far = chat.reply.text_content()
    chat.press("Try again")
    expect(chat.problem).to_contain_text("be reached")
    chat.send("Anyone there?")
    chat.wait_for_end()
    expect(chat.message).to_have_value("Anyone there?")
    assert chat.replies.all_text_contents() == [so_far]


def test_a_regeneration_that_fails_keeps_the_good_reply_and_its_own_text(chat):
    chat.ask("Hi")
    chat.page.route("**/streams", lambda route: route.abort(), times=1)
    chat.press("Regenerate")
    expect(chat.problem).to_contain_text("be reached")
    expect(chat.replies).to_have_text(["Yes."])

    failure = event("failed", {"error": {"message": "<b>it broke", "code": "x"}})
    answer = {"content_type": "text/event-stream", "body": "id: 1\n"}
    answer["body"] += event("message", {"text": "2*"}) + failure
    chat.page.route("**/streams/*", lambda route: route.fulfill(**answer))
    chat.press("Regenerate")
    expect(chat.turn.get_by_role("alert")).to_have_text("<b>it broke")
    expect(chat.reply).to_have_text("2*")
    chat.press("Previous version")
    expect(chat.reply).to_have_text("Yes.")


def test_a_stream_shows_that_it_is_reconnecting_and_then_that_it_is_gone(chat, server):
    answer = {"status": 200, "content_type": "text/event-stream", "body": "retry: 100\n\n"}
    chat.page.route("**/streams/*", lambda route: route.fulfill(**answer))
    chat.send("Hi")
    expect(chat.turn).to_contain_text("Reconnecting")
    answer["status"] = 404
    expect(chat.turn.get_by_role("alert")).to_contain_text("The connection was lost")

    chat.page.unroute("**/streams/*")
    chat.ask("Again")
    assert server.prompt == "<user>Again<assistant>"  # A question without a reply is left out.
