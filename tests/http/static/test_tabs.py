"""Two tabs share their chats, and neither overwrites the other."""

from playwright.sync_api import expect

from tests.http.static.chat_page import in_both_browsers
from tests.servers import eventually


@in_both_browsers
def test_two_tabs_that_answer_the_same_turn_make_two_versions(chat):
    chat.ask("One")
    chat.wait_until_stored()
    other = chat.in_another_tab()
    expect(other.questions).to_have_text(["One"])

    held = []
    other.page.route("**/streams", lambda route: held.append(route))
    other.send("From the other")
    eventually(lambda: other.page.title() and held)
    chat.ask("From the first")
    held[0].continue_()
    expect(other.questions).to_have_text(["One", "From the other"])
    expect(chat.turn).to_contain_text("2 of 2")
    expect(chat.questions).to_have_text(["One", "From the first"])
    chat.wait_until_stored()
    assert [turn["reply"] for turn in chat.stored("turns")] == ["Yes."] * 3


def test_each_tab_keeps_its_own_draft_and_a_new_tab_finds_that_of_a_closed_one(chat):
    chat.message.fill("Mine")
    eventually(lambda: chat.stored("drafts"))
    other = chat.in_another_tab()
    other.message.press_sequentially("Yours", delay=50)  # For longer than a claim takes.
    for tab, text in (chat, "Mine"), (other, "Yours"):
        tab.page.reload()
        expect(tab.message).to_have_value(text)

    other.page.close()
    expect(chat.in_another_tab().message).to_have_value("Yours")


def test_a_duplicated_tab_gets_a_copy_of_the_draft(chat):
    chat.message.fill("Mine")
    with chat.page.expect_popup() as popup:  # This copies sessionStorage, as "Duplicate tab" does.
        chat.page.evaluate("void open(location.href)")
    copy = popup.value.get_by_label("Message", exact=True)
    expect(copy).to_have_value("Mine")
    copy.fill("Yours")
    eventually(lambda: {draft["text"] for draft in chat.stored("drafts")} == {"Mine", "Yours"})


def test_a_second_tab_watches_a_reply_and_can_stop_it_or_take_it_over(chat, server):
    server.say("Once upon a time", hold_after=4)
    chat.send("One")
    expect(chat.reply).to_have_text("Once")
    other = chat.in_another_tab()
    expect(other.reply).to_have_text("Once")
    other.press("Stop")
    expect(chat.turn).to_contain_text("Stopped")

    chat.send("Two")
    expect(other.replies).to_have_text(["Once", "Once"])
    other.act_on("One", "Rename")
    other.field("Name").fill("Story")
    other.press("Save")
    expect(chat.titles).to_have_text(["Story"])
    chat.page.close()
    server.release()
    expect(other.reply).to_have_text("Once upon a time")


def test_of_two_tabs_that_end_a_reply_the_one_with_more_of_it_wins(chat):
    chat.ask("One")
    chat.wait_until_stored()
    [turn] = chat.stored("turns")
    save = "async (turn) => (await import('./assets/storage/database.js')).save('turns', turn)"
    chat.page.evaluate(save, turn | {"reply": "Y", "numEvents": 1, "ending": "failed"})
    assert chat.stored("turns") == [turn]
    expect(chat.reply).to_have_text("Yes.")

    longer = turn | {"reply": "Yes. Really.", "numEvents": 12}
    chat.page.evaluate(save, longer)
    assert chat.stored("turns") == [longer]
    expect(chat.reply).to_have_text("Yes. Really.")


def test_deleting_a_chat_leaves_another_tab_its_draft(chat):
    chat.ask("One")
    chat.message.fill("Unsent")
    other = chat.in_another_tab()
    other.act_on("One", "Delete")
    expect(chat.page.get_by_text("This chat has been deleted.")).to_be_visible()
    expect(chat.questions).to_have_text(["One"])

    other.page.get_by_text("Recently deleted").click()
    other.press("Erase them now")
    other.press("Erase")
    expect(chat.questions).to_have_count(0)
    chat.press("Send")
    expect(other.titles).to_have_text(["Unsent"])
