from playwright.sync_api import expect

from tests.http.static.chat_page import in_both_browsers

# What version 0.1.0 stored: the text of each field. It stored a top-p that was out of range, too.
STORED_BY_RELEASE = {
    "System prompt": ("localStorage", "triolet.system", ' Be brief.\n"Très" brief. '),
    "Temperature": ("localStorage", "triolet.temperature", ""),
    "Top-p": ("localStorage", "triolet.top_p", "5"),
    "Top-k": ("localStorage", "triolet.top_k", "40"),
    "Repetition penalty": ("localStorage", "triolet.repetition_penalty", "1.10"),
    "Max tokens": ("localStorage", "triolet.max_tokens", "1e2"),
    "Seed": ("localStorage", "triolet.seed", "0"),
    "API key": ("sessionStorage", "triolet.key", " sesame "),
}


def retype(field, text):
    """In Firefox, Playwright's own `fill` adds to what a number field has."""
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)


def test_settings_that_the_released_page_stored_open_whole_and_are_sent(chat):
    store = "(all) => all.forEach(([storage, key, value]) => window[storage].setItem(key, value))"
    chat.page.evaluate(store, [list(each) for each in STORED_BY_RELEASE.values()])
    chat.page.reload()
    chat.send("Hi")
    expect(chat.problem).to_contain_text("The server refused one of the settings.")
    chat.press("Open Settings")
    expect(chat.field("Top-p")).to_be_focused()
    for label, (_, _, value) in STORED_BY_RELEASE.items():
        expect(chat.field(label)).to_have_value(value)

    chat.field("Top-p").fill("0.5")
    chat.page.get_by_label("Thinking").select_option("Off")
    chat.press("Save")
    with chat.page.expect_request("**/streams") as request:
        chat.press("Send")
    assert request.value.headers["x-api-key"] == "sesame"
    assert request.value.post_data_json == {
        "messages": [
            {"role": "system", "content": 'Be brief.\n"Très" brief.'},
            {"role": "user", "content": "Hi"},
        ],
        "top_p": 0.5,
        "top_k": 40,
        "repetition_penalty": 1.1,
        "max_tokens": 100,
        "seed": 0,
        "enable_thinking": False,
    }
    expect(chat.reply).to_have_text("Yes.")


def test_a_tab_saves_only_what_was_changed_in_it(chat, server):
    other = chat.in_another_tab()
    other.press("Settings")
    chat.configure({"System prompt": "Be brief."})
    other.field("Seed").fill("7")
    other.press("Save")
    other.press("Settings")
    other.press("Cancel")

    other.ask("Hi")
    assert server.prompt == "<system>Be brief.<user>Hi<assistant>"
    chat.press("Settings")
    expect(chat.field("System prompt")).to_have_value("Be brief.")
    expect(chat.field("Seed")).to_have_value("7")


def test_a_reload_asks_before_it_drops_what_was_typed_in_the_settings(chat):
    chat.press("Settings")
    chat.field("System prompt").fill("A long one.")
    with chat.page.expect_event("dialog") as question:
        chat.page.evaluate("setTimeout(() => location.reload())")
    assert question.value.type == "beforeunload"
    question.value.dismiss()


@in_both_browsers
def test_escape_cancels_and_neither_that_nor_a_reset_is_final(chat):
    chat.press("Settings")
    chat.field("System prompt").fill("A long one.")
    retype(chat.field("Top-p"), "5")
    chat.press("Save")
    expect(chat.field("Top-p")).to_be_focused()  # It is out of range, so the dialog stays.
    chat.field("System prompt").press("Escape")
    expect(chat.page.get_by_role("dialog")).to_be_hidden()
    assert chat.page.evaluate("localStorage.length") == 0
    chat.ask("Hi")

    chat.press("Undo")
    retype(chat.field("Top-p"), "1")
    chat.press("Save")
    for name in "Settings", "Reset", "Save":
        chat.press(name)
    assert chat.page.evaluate("localStorage['triolet.system']") == ""
    chat.press("Undo")
    assert chat.page.evaluate("localStorage['triolet.system']") == "A long one."
