import base64
import io

from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.http.static.chat_page import ChatPage, in_both_browsers, picture_file
from tests.http.static.fake_server import running_fake_server
from tests.servers import eventually

PASTE = """async (data) => {
    const blob = new Blob([Uint8Array.fromBase64(data)], { type: "image/png" });
    await navigator.clipboard.write([new ClipboardItem({ "image/png": blob })]);
}"""


def paste(chat, file):
    chat.page.evaluate(PASTE, base64.b64encode(file["buffer"]).decode())
    chat.message.press("ControlOrMeta+v")


def drop(chat, file, folder):
    (path := folder / file["name"]).write_bytes(file["buffer"])
    devtools = chat.page.context.new_cdp_session(chat.page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in "dragEnter", "dragOver", "drop":
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 300, "data": data})


def seen_by(server):
    return [Image.open(io.BytesIO(data)) for data in server.pictures]


@in_both_browsers
def test_a_photo_is_sent_small_and_upright_and_stays_with_its_draft_and_its_question(chat, server):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Camera"})
    chat.attach(picture_file("photo.jpg", (3000, 1500), exif=exif))
    chat.message.fill("What is this?")
    eventually(lambda: chat.stored("pictures"))
    chat.page.reload()
    expect(chat.attached).to_have_attribute("alt", "photo.jpg")
    chat.press("Send")
    expect(chat.reply).to_have_text("Yes.")
    expect(chat.turn.get_by_alt_text("photo.jpg")).to_have_js_property("naturalHeight", 2048)
    expect(chat.attached).to_have_count(0)
    [photo] = seen_by(server)
    assert (photo.format, photo.size, dict(photo.getexif())) == ("JPEG", (1024, 2048), {})

    first_prompt = server.prompt
    chat.wait_for_end()
    chat.ask("And now?")
    assert server.prompt == f"{first_prompt}Yes.<user>And now?<assistant>"
    chat.page.get_by_role("button", name="Edit").first.click()
    expect(chat.attached).to_have_count(1)
    chat.ask("Who is this?")
    assert server.prompt == first_prompt.replace("What", "Who")
    assert len(chat.stored("pictures")) == 1


def test_pictures_are_pasted_dropped_removed_with_undo_and_erased_with_their_chat(
    chat, server, tmp_path
):
    note = {"name": "note.png", "mimeType": "image/png", "buffer": b"Not a picture"}
    chat.attach(note, picture_file("clear.webp", colour=(0, 0, 0, 0), mode="RGBA"))
    expect(chat.problem).to_contain_text("read note.png as a picture")
    paste(chat, picture_file("a.png", colour="blue"))
    expect(chat.attached).to_have_count(2)
    drop(chat, picture_file("dropped.gif", colour="red"), tmp_path)
    chat.press("Remove dropped.gif")
    expect(chat.attached).to_have_count(2)
    chat.press("Undo")
    chat.press("Send")  # Pictures need no text.
    expect(chat.reply).to_have_text("Yes.")
    colours = [picture.convert("RGB").getpixel((0, 0)) for picture in seen_by(server)]
    assert colours == [(255, 255, 255), (0, 0, 255), (255, 0, 0)]

    chat.act_on("Untitled", "Delete")
    chat.page.get_by_text("Recently deleted").click()
    assert len(chat.stored("pictures")) == 3
    chat.press("Erase them now")
    chat.press("Erase")
    eventually(lambda: chat.stored("pictures") == [])


def test_an_imported_chat_has_its_pictures_and_goes_on_with_a_model_that_cannot_see(chat):
    chat.attach(picture_file("a.png", colour="green"))
    chat.ask("One")
    exported = chat.download(lambda: chat.press("Export all")).path()

    with running_fake_server(can_see=False) as server:
        chat = ChatPage(chat.page).open(server.url)
        chat.page.locator("#import-file").set_input_files(exported)
        chat.switch_to("One")
        expect(chat.turn.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 40)
        expect(chat.page.locator("#model")).to_have_text("fake")
        expect(chat.button("Add a picture")).to_be_hidden()
        paste(chat, picture_file("b.png"))
        expect(chat.problem).to_contain_text("see pictures")
        chat.ask("Two")
        assert server.prompt == "<user>One<assistant>Yes.<user>Two<assistant>"
