"""Asking, and what becomes of a question and its reply."""

import re

from playwright.sync_api import expect

from tests.http.static.chat_page import in_both_browsers

HOSTILE = (
    "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> "
    "[click](javascript:window.ran=1) <a href='javascript:window.ran=1'>here</a>"
)


def sent_by(chat, action):
    with chat.page.expect_request("**/streams") as request:
        action()
    chat.wait_for_end()
    return request.value.post_data_json


def test_a_chat_sends_its_settings_and_history_and_reports_cached_tokens(real_chat):
    chat = real_chat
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


def test_a_real_model_continues_a_reply_that_was_cut_off(real_chat):
    chat = real_chat
    chat.configure({"Temperature": 0, "Max tokens": 3})
    chat.ask("What is the capital of France?")
    expect(chat.turn).to_contain_text("Cut off at the token limit")
    expect(chat.reply).to_have_text("The capital of")
    chat.press("Continue")
    expect(chat.reply).to_have_text("The capital of France is Paris")


@in_both_browsers
def test_what_people_and_models_write_stays_as_it_was_written(chat, server):
    code = "def area(self):\n    return self.__width*self.__height*2"
    sums = "2*3*4 = 24, x**2 + y**2, __init__"
    server.say(f"<think>{HOSTILE}</think>{HOSTILE}\n\n{sums}\n\n{code}")
    chat.ask(HOSTILE)
    for part in chat.questions, chat.reply.locator("p").first, chat.turn.locator(".thoughts p"):
        expect(part).to_have_text(HOSTILE)
        expect(part.locator("*")).to_have_count(0)
    expect(chat.titles).to_have_text(HOSTILE[:80])
    lines = chat.reply.inner_text().splitlines()
    assert list(filter(None, lines)) == [HOSTILE, sums, *code.splitlines()]
    assert chat.page.evaluate("window.ran") is None


def test_the_policy_refuses_html_from_a_string(server, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        attempt = "try { document.body.innerHTML = '<b>' } catch (error) { error.message }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_thoughts_are_open_until_the_reply_begins_and_code_has_a_copy_button(chat, server):
    thought = "<think>Let me see."
    server.say(f"{thought}</think>Run:\n```sh\necho '<b>'\n\n  ls\n```", hold_after=len(thought))
    chat.send("How?")
    thoughts = chat.turn.get_by_text("Let me see.")
    expect(thoughts).to_be_visible()
    server.release()
    chat.wait_for_end()
    expect(thoughts).to_be_hidden()
    chat.turn.get_by_text("Thoughts").click()
    expect(thoughts).to_be_visible()
    assert chat.copy(chat.reply.locator("figure")) == "echo '<b>'\n\n  ls"


def test_a_double_click_is_one_action(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.message.fill("Go")
    chat.button("Send").dblclick(delay=60)
    expect(chat.reply).to_have_text("Once")
    expect(chat.turn).to_contain_text("Writing")

    chat.message.fill("A draft")
    chat.button("Stop").dblclick(delay=60)
    expect(chat.turn).to_contain_text("Stopped")

    server.say("Yes.")
    chat.button("Regenerate").dblclick(delay=60)
    expect(chat.reply).to_have_text("Yes.")
    expect(chat.turn).to_contain_text("2 of 2")
    expect(chat.questions).to_have_text(["Go"])
    expect(chat.message).to_have_value("A draft")

    chat.press("New chat")
    chat.ask("Above")
    chat.press("Actions for Above")
    chat.button("Export").dblclick(delay=60)  # The next chat's link moves up to this place.
    assert chat.page.title().startswith("Above")
    expect(chat.questions).to_have_text(["Above"])


@in_both_browsers
def test_an_edited_question_is_asked_again_and_what_followed_the_old_one_is_kept(chat, server):
    for question in "One", "Two", "Three":
        chat.ask(question)
    chat.message.fill("Four")
    chat.page.get_by_role("button", name="Edit").nth(1).click()
    expect(chat.message).to_have_value("Two")
    server.say("No.")
    chat.send("Deux")
    expect(chat.replies).to_have_text(["Yes.", "No."])
    assert server.prompt == "<user>One<assistant>Yes.<user>Deux<assistant>"
    expect(chat.message).to_have_value("Four")

    chat.wait_until_stored()
    chat.press("Previous version")
    expect(chat.questions).to_have_text(["One", "Two", "Three"])
    chat.page.reload()
    expect(chat.questions).to_have_text(["One", "Two", "Three"])
    chat.press("Next version")
    expect(chat.questions).to_have_text(["One", "Deux"])


def test_an_edit_survives_a_reload_and_cancelling_it_can_be_undone(chat):
    chat.ask("One")
    chat.wait_until_stored()
    chat.press("Edit")
    expect(chat.message).to_have_value("One")
    chat.message.fill("One, at great length")
    chat.page.reload()
    expect(chat.message).to_have_value("One, at great length")
    chat.message.press("Escape")
    expect(chat.message).to_have_value("")
    chat.press("Undo")
    chat.press("Send")
    expect(chat.questions).to_have_text(["One, at great length"])
    expect(chat.turn).to_contain_text("2 of 2")


def test_what_is_typed_while_a_message_is_on_its_way_stays_in_the_box(chat):
    held = []
    chat.page.route("**/streams", lambda route: held.append(route))
    with chat.page.expect_request("**/streams"):
        chat.send("One")
    chat.page.keyboard.type("Two")
    held[0].continue_()
    expect(chat.questions).to_have_text(["One"])
    expect(chat.message).to_have_value("Two")
