"""Chats are kept in the browser, and come back."""

import json
import random

from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage, in_both_browsers, picture_file
from tests.servers import eventually


@in_both_browsers
def test_a_reload_brings_back_the_chat_the_draft_and_the_reply_under_way(chat, server):
    chat.ask("One")
    server.say("<think>Hm</think>Once upon a time", hold_after=21)
    chat.send("Two")
    expect(chat.reply).to_have_text("Once")
    chat.message.fill("Three\nand more")
    chat.page.reload()
    expect(chat.replies).to_have_text(["Yes.", "Once"])
    expect(chat.message).to_have_value("Three\nand more")

    server.release()
    expect(chat.reply).to_have_text("Once upon a time")
    chat.wait_for_end()
    expect(chat.turn.locator(".thoughts p")).to_have_text("Hm")


def test_a_reply_that_the_server_has_forgotten_keeps_its_text_and_can_be_continued(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.send("Go")
    eventually(lambda: [turn["reply"] for turn in chat.stored("turns")] == ["Once"])
    chat.page.route("**/streams/*", lambda route: route.fulfill(status=404), times=1)
    chat.page.reload()
    expect(chat.turn.get_by_role("alert")).to_contain_text("no longer has this reply")
    server.say(" more")
    chat.press("Continue")
    expect(chat.reply).to_have_text("Once more")
    assert server.prompt == "<user>Go<assistant>Once"


def test_each_chat_keeps_its_draft_and_its_reply_goes_on_while_another_is_open(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.send("Story")
    expect(chat.reply).to_have_text("Once")
    chat.message.fill("For the story")
    chat.press("New chat")
    expect(chat.message).to_have_value("")
    chat.message.fill("For a new chat")
    server.release()
    chat.wait_until_stored()

    chat.switch_to("Story")
    expect(chat.reply).to_have_text("Once upon a time")
    expect(chat.message).to_have_value("For the story")
    chat.page.go_back()
    expect(chat.message).to_have_value("For a new chat")
    expect(chat.questions).to_have_count(0)


@in_both_browsers
def test_chats_are_listed_renamed_and_deleted_and_nothing_goes_without_undo_or_asking(chat):
    chat.ask("One")
    chat.press("New chat")
    chat.ask("Two")
    chat.message.fill("A draft")
    chat.act_on("One", "Rename")
    chat.field("Name").fill("<b>First")
    chat.press("Save")
    expect(chat.titles).to_have_text(["Two", "<b>First"])
    chat.field("Find a chat by its name").fill("fir")
    expect(chat.titles).to_have_text(["<b>First"])
    chat.field("Find a chat by its name").clear()

    chat.act_on("Two", "Delete")
    expect(chat.titles).to_have_text(["<b>First"])
    expect(chat.questions).to_have_count(0)
    chat.page.keyboard.press("Enter")  # Undo has the focus.
    expect(chat.questions).to_have_text(["Two"])
    expect(chat.message).to_have_value("A draft")

    chat.act_on("Two", "Delete")
    chat.act_on("<b>First", "Delete")
    eventually(lambda: all(each["deletedAt"] for each in chat.stored("chats")))
    chat.page.reload()
    chat.page.get_by_text("Recently deleted").click()
    for name in "Erase them now", "Cancel", "Restore <b>First", "Erase them now", "Erase":
        chat.press(name)
    eventually(lambda: [turn["question"] for turn in chat.stored("turns")] == ["One"])
    assert chat.stored("drafts") == []
    expect(chat.titles).to_have_text(["<b>First"])


def test_a_chat_opens_and_is_exported_with_the_version_that_was_chosen_last(chat, server):
    chat.ask("One")
    server.say("No.")
    chat.press("Regenerate")
    expect(chat.reply).to_have_text("No.")
    chat.press("Previous version")
    chat.press("New chat")
    assert "Yes." in chat.download(lambda: chat.act_on("One", "Export")).path().read_text()
    chat.page.reload()
    chat.switch_to("One")
    expect(chat.reply).to_have_text("Yes.")


def test_a_chat_that_is_opened_again_while_it_is_being_read_is_not_taken_for_missing(chat):
    chat.ask("One")
    chat.press("New chat")
    chat.titles.evaluate("(link) => (link.click(), link.click())")
    expect(chat.questions).to_have_text(["One"])


def test_the_bin_keeps_a_chat_for_thirty_days(chat):
    chat.ask("One")
    chat.act_on("One", "Delete")
    deleted_at = eventually(lambda: chat.stored("chats")[0]["deletedAt"]) / 1000
    chat.page.clock.set_system_time(deleted_at + 29 * 86400)
    chat.page.reload()
    chat.ask("Two")
    assert len(chat.stored("turns")) == 2
    chat.page.clock.set_system_time(deleted_at + 31 * 86400)
    chat.page.reload()
    eventually(lambda: [turn["question"] for turn in chat.stored("turns")] == ["Two"])


def test_chats_are_exported_and_another_browser_imports_every_version(chat, server, browser):
    chat.ask("Où/est?")
    server.say("<think>Hm.\nSo.</think>**Là**")
    chat.press("Regenerate")
    expect(chat.reply).to_have_text("Là")
    chat.wait_for_end()
    markdown = chat.download(lambda: chat.act_on("Où/est?", "Export"))
    expected = "# Où/est?\n\n## You\n\nOù/est?\n\n## fake\n\n> Hm.\n> So.\n\n**Là**\n"
    assert markdown.path().read_text() == expected
    assert markdown.suggested_filename.endswith("est.md")

    whole = chat.download(lambda: chat.press("Export all")).path().read_bytes()
    damaged = json.loads(whole)
    del damaged["turns"][1]["reply"]
    with browser.new_context() as context:
        elsewhere = ChatPage(context.new_page()).open(server.url)
        for data, report in [
            (whole[:-9], "a.json is not a whole file from"),
            (json.dumps(damaged).encode(), "a.json is damaged, so nothing was imported."),
            (b"\xef\xbb\xbf" + whole, "Imported 1 chat."),
            (whole, "is here already"),
        ]:
            file = {"name": "a.json", "mimeType": "application/json", "buffer": data}
            elsewhere.page.locator("#import-file").set_input_files(file)
            expect(elsewhere.page.locator("#toast")).to_contain_text(report)
        elsewhere.switch_to("Où/est?")
        expect(elsewhere.reply).to_have_text("Là")
        elsewhere.press("Previous version")
        expect(elsewhere.reply).to_have_text("Yes.")


def test_full_storage_is_announced_and_what_waited_is_stored_once_there_is_room(chat, server):
    devtools = chat.page.context.new_cdp_session(chat.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    chat.page.reload()
    trouble = chat.page.locator("#storage-trouble")
    chat.ask("One")
    chat.message.fill(draft := random.Random(0).randbytes(5000).hex())
    expect(trouble).to_contain_text("storage is full")

    chat.press("New chat")
    chat.switch_to("One")
    expect(chat.reply).to_have_text("Yes.")
    expect(chat.message).to_have_value(draft)
    with chat.page.expect_event("dialog") as question:
        chat.page.evaluate("setTimeout(() => location.reload())")
    assert question.value.type == "beforeunload"
    question.value.dismiss()

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    chat.ask("Two")
    expect(trouble).to_be_hidden()
    chat.wait_until_stored()
    chat.page.reload()
    expect(chat.questions).to_have_text(["One", "Two"])


def test_removing_a_picture_that_does_not_fit_lets_the_rest_be_stored(chat):
    """A real quota won't do here, since Chromium may go on counting a write that it refused."""
    chat.page.evaluate("""() => {
        const { put } = IDBObjectStore.prototype;
        IDBObjectStore.prototype.put = function (record) {
            return this.name === "pictures" ? this.transaction.abort() : put.call(this, record);
        };
    }""")
    chat.attach(picture_file("a.png"))
    expect(chat.page.locator("#storage-trouble")).to_be_visible()
    chat.message.fill("A draft")
    chat.press("Remove a.png")
    expect(chat.page.locator("#storage-trouble")).to_be_hidden()
    assert [draft["text"] for draft in chat.stored("drafts")] == ["A draft"]


def test_without_any_storage_the_page_says_so_and_works_and_exports(page, server):
    page.add_init_script("""
        for (const name of ["indexedDB", "localStorage", "sessionStorage", "BroadcastChannel"]) {
            const get = () => { throw new DOMException("Denied", "SecurityError"); };
            Object.defineProperty(window, name, { get });
        }
    """)
    chat = ChatPage(page).open(server.url)
    expect(page.locator("#storage-trouble")).to_contain_text("last only as long as this tab")
    chat.configure({"System prompt": "Be brief."})
    expect(page.locator("#toast")).to_contain_text("store the settings")
    chat.ask("One")
    assert server.prompt.startswith("<system>Be brief.")
    chat.press("New chat")
    chat.ask("Two")
    chat.switch_to("One")
    expect(chat.questions).to_have_text(["One"])
    exported = json.loads(chat.download(lambda: chat.press("Export all")).path().read_text())
    assert [turn["question"] for turn in exported["turns"]] == ["Two", "One"]
