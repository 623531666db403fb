"""The chat page, driven by the labels that a person or a screen reader gets."""

import io
import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.servers import eventually

STORY = "Tell a long story about a lighthouse."

in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)

READ_STORE = """(store) => new Promise((resolve) => {
    indexedDB.open("triolet").onsuccess = ({ target: { result: database } }) => {
        const request = database.transaction(store).objectStore(store).getAll();
        request.onsuccess = () => resolve(request.result);
        database.close();
    };
})"""


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


def picture_file(name, size=(40, 30), colour="red", mode="RGB", **options):
    """A file to attach, in the format that its *name* says."""
    kind, data = Image.registered_extensions()[name[name.index(".") :]], io.BytesIO()
    Image.new(mode, size, colour).save(data, kind, **options)
    return {"name": name, "mimeType": Image.MIME[kind], "buffer": data.getvalue()}


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".question")
        self.replies = page.locator(".reply")
        self.turn = page.locator(".turn").last
        self.reply = self.turn.locator(".reply")
        self.problem = page.locator("#problem")
        self.attached = page.locator("#attached img")
        self.titles = page.locator("#chat-list a")
        self.leased = page.locator("#leased")

    def open(self, url):
        self.page.goto(url)
        return self

    def in_another_tab(self, url=None):
        return ChatPage(self.page.context.new_page()).open(url or self.page.url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def press(self, name):
        self.button(name).click()

    def act_on(self, title, action):
        self.press(f"Actions for {title}")
        self.press(action)

    def switch_to(self, title):
        self.page.get_by_role("link", name=title).click()

    def configure(self, settings):
        self.press("Settings")
        for label, value in settings.items():
            self.field(label).fill(str(value))
        self.press("Save")

    def attach(self, *files):
        expect(self.button("Add a picture")).to_be_visible()
        self.page.locator("#picture-files").set_input_files(files)

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.questions.last).to_have_text(text)
        self.wait_for_end()

    def wait_for_end(self):
        expect(self.button("Send")).to_be_enabled()
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def stored(self, store):
        return self.page.evaluate(READ_STORE, store)

    def wait_until_stored(self):
        """Return once the database has the end of every reply."""
        eventually(lambda: (turns := self.stored("turns")) and all("ending" in t for t in turns))

    def start_endless_reply(self):
        """Return once a reply is streaming that has no end token, and so can't end first."""

        def ignore_eos(route):
            route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

        self.page.route("**/streams", ignore_eos, times=1)
        self.send(STORY)
        expect(self.reply).not_to_be_empty()
        expect(self.leased).to_have_text(re.compile(r"^[1-9]"))

    def copy(self, scope):
        """Press the Copy button in *scope*, and return what it copied."""
        self.page.evaluate("navigator.clipboard.writeText('')")
        scope.get_by_role("button", name="Copy").click()
        return eventually(lambda: self.page.evaluate("navigator.clipboard.readText()"))

    def download(self, action):
        with self.page.expect_download() as download:
            action()
        return download.value
