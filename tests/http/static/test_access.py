"""The page on a phone, in the dark, with a keyboard and with a screen reader."""

import re

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage, picture_file

REPLY = (
    f"<think>Hm.</think># Title\n\n{'w' * 120} [link](https://a.test)\n\n> Quoted\n\n"
    f"| a | b |\n|-|-|\n| {'w' * 120} | c |\n\n```py\n{'w' * 120}\n```\n\n1. x\n2. y"
)

# Lists what axe finds, what is too small for a finger, and what makes the page scroll sideways.
FIND_FAULTS = """async () => {
    const { violations } = await axe.run({ resultTypes: ["violations"] });
    const isSmall = (node) => {
        const { width, height } = node.getBoundingClientRect();
        return node.checkVisibility() && Math.min(width, height) < 44;
    };
    const all = (selector) => [...document.querySelectorAll(selector)];
    const overflows = (node) => node.scrollWidth > node.clientWidth;
    return [
        ...violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${id}: ${html}`)),
        ...all("button, input, select, textarea, summary, nav a").filter(isSmall)
            .map((node) => `small: ${node.outerHTML}`),
        ...all("html, main, #scroller, #pool, #lists, dialog").filter(overflows)
            .map((node) => `overflows: ${node.localName}#${node.id}`),
    ];
}"""


@pytest.mark.parametrize(("width", "scheme"), [(1400, "light"), (320, "dark")])
def test_every_view_passes_axe_has_large_targets_and_fits(chat, server, width, scheme):
    def check():
        assert chat.page.evaluate(FIND_FAULTS) == []

    def show_list():
        if chat.button("Chats").is_visible():
            chat.press("Chats")

    chat.page.set_viewport_size({"width": width, "height": 700})
    chat.page.emulate_media(color_scheme=scheme)
    chat.page.evaluate(AXE_SCRIPT)
    colour = chat.page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (max(map(int, re.findall(r"\d+", colour))) < 64) == (scheme == "dark")
    check()

    chat.ask("Old")
    show_list()
    chat.act_on("Old", "Delete")
    chat.press("New chat")
    server.say(REPLY)
    chat.attach(picture_file("wide.png", (900, 100)))
    chat.ask("w" * 120)
    chat.press("Regenerate")
    expect(chat.turn).to_contain_text("2 of 2")
    chat.wait_for_end()
    for part in chat.leased, chat.turn.locator("footer"), chat.button("Send"):
        expect(part).to_be_in_viewport()
    chat.press("Edit")
    expect(chat.message).to_have_value("w" * 120)
    chat.send("w" * 20_000)
    expect(chat.problem).to_be_visible()
    check()

    show_list()
    chat.page.get_by_text("Recently deleted").click()
    chat.press(f"Actions for {'w' * 80}")
    check()
    for name in "Settings", "Erase them now", "Rename":
        chat.press(name)
        check()
        expect(chat.button("Cancel")).to_be_in_viewport()
        chat.press("Cancel")


def test_on_a_phone_enter_adds_a_line_and_the_button_sends(browser, server):
    with browser.new_context(is_mobile=True, has_touch=True) as context:
        chat = ChatPage(context.new_page()).open(server.url)
        chat.message.press_sequentially("a\nb")
        chat.button("Send").tap()
        expect(chat.reply).to_have_text("Yes.")
        assert server.prompt == "<user>a\nb<assistant>"


def test_the_keys_of_an_input_method_neither_send_nor_stop(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.message.fill("日本")
    as_in_chromium_and_safari = {"isComposing": True}, {"keyCode": 229}
    for details in as_in_chromium_and_safari:
        chat.message.dispatch_event("keydown", {"key": "Enter", **details})
    chat.send("日本語")
    expect(chat.reply).to_have_text("Once")
    for details in as_in_chromium_and_safari:
        chat.message.dispatch_event("keydown", {"key": "Escape", **details})
    server.release()
    expect(chat.reply).to_have_text("Once upon a time")
    expect(chat.questions).to_have_text(["日本語"])


def test_the_keyboard_alone_asks_stops_edits_and_opens_another_chat(chat, server):
    keyboard = chat.page.keyboard

    def reach(target, key):
        for _ in range(20):
            if target.evaluate("(node) => node === document.activeElement"):
                return keyboard.press("Enter")
            keyboard.press(key)
        pytest.fail(f"{key} never reaches {target}")

    server.say("Once upon a time", hold_after=4)
    expect(chat.message).to_be_focused()
    for key in "a", "Shift+Enter", "b", "Enter":
        keyboard.press(key)
    expect(chat.reply).to_have_text("Once")
    assert server.prompt == "<user>a\nb<assistant>"
    reach(chat.button("Stop"), "Tab")
    expect(chat.page.get_by_role("status").filter(has_text="Stopped")).to_be_attached()
    expect(chat.message).to_be_focused()

    server.say("Yes.")
    reach(chat.button("Edit"), "Shift+Tab")
    expect(chat.message).to_be_focused()
    keyboard.type("c\n")
    expect(chat.questions).to_have_text(["a bc"])
    reach(chat.button("Previous version"), "Shift+Tab")
    expect(chat.questions).to_have_text(["a b"])
    expect(chat.button("Previous version")).to_be_focused()

    reach(chat.button("New chat"), "Shift+Tab")
    expect(chat.questions).to_have_count(0)
    reach(chat.titles, "Tab")
    expect(chat.reply).to_have_text("Once")
