"""The chat page, driven by the labels that a person or a screen reader gets."""

import json
import re

from playwright.sync_api import expect

from tests.servers import eventually

STORY = "Tell a long story about a lighthouse."


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.turn = page.locator(".turn").last
        self.reply = self.turn.locator(".reply")
        self.leased = page.locator("#leased")

    def open(self, url):
        self.page.goto(url)
        return self

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def configure(self, settings):
        self.press("Settings")
        for label, value in settings.items():
            self.page.get_by_label(label, exact=True).fill(str(value))
        self.press("Done")

    def send(self, text):
        message = self.page.get_by_label("Message", exact=True)
        message.fill(text)
        message.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait_for_end()

    def wait_for_end(self):
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def start_endless_reply(self):
        """Return once a reply is streaming that has no end token, and so can't end first."""

        def ignore_eos(route):
            route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

        self.page.route("**/streams", ignore_eos, times=1)
        self.send(STORY)
        expect(self.reply).not_to_be_empty()
        expect(self.leased).to_have_text(re.compile(r"^[1-9]"))

    def script_reply(self, text, ending=None):
        """Put *text* in the model's mouth, a character to an event."""
        events = [event("message", {"text": character}) for character in text]
        body = "".join(events) + (ending or event("done", {"finish_reason": "stop", "usage": None}))
        self.page.route(
            "**/streams/*",
            lambda route: route.fulfill(content_type="text/event-stream", body=body),
        )

    def copy(self, scope):
        """Press the Copy button in *scope*, and return what it copied."""
        self.page.evaluate("navigator.clipboard.writeText('')")
        scope.get_by_role("button", name="Copy").click()
        return eventually(lambda: self.page.evaluate("navigator.clipboard.readText()"))
