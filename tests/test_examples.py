"""Each example, run as a person would. Those that need a browser are in ``tests/http/static``."""

import json
import re
import subprocess
import sys

from PIL import ExifTags, Image, ImageDraw, ImageFont

from tests import ROOT
from tests.checkpoints import REAL_MODEL
from tests.servers import START_SECONDS

EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_stream_prints_the_reply_and_its_length():
    assert re.fullmatch(r".*Paris.*\n\[(stop|length) after \d+ tokens\]\n", run("stream.py"), re.S)


def test_describe_image_reads_a_photo_that_was_taken_sideways(tmp_path):
    picture = Image.new("RGB", (640, 400), "white")
    ImageDraw.Draw(picture).text((100, 100), "4729", "black", ImageFont.load_default(170))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif)
    assert "4729" in run("describe_image.py", tmp_path / "photo.jpg", "What number is this?")


def test_race_keeps_the_short_reply_and_frees_the_others():
    output = run("race.py")
    assert "Paris" in output
    assert output.endswith("[2 cancelled, 0 blocks leased]\n")


def test_deadline_ends_both_replies():
    assert run("deadline.py").endswith(
        "[out of time, 0 blocks leased]\n[the reply was not complete after 0.25 s]\n"
    )


def test_conversation_is_restored_without_the_abandoned_turn_and_hits_the_cache():
    second_turn = run("conversation.py").partition("What is my cat called?")[2]
    assert "Biscuit" in second_turn
    assert re.search(r"\[[1-9]\d+ prompt tokens came from the cache\]", second_turn)
    assert second_turn.endswith("['system', 'user', 'assistant', 'user', 'assistant']\n")


def test_openai_client_streams_from_a_server(real_server):
    assert "Paris" in run("openai_client.py", real_server.url)


def test_batch_labels_every_line_in_order_and_survives_a_bad_one(tmp_path):
    reviews = ["I love it, it is wonderful!", "a " * 9000 + "a", "It broke on the first day."]
    (tmp_path / "reviews.txt").write_text("\r\n".join([*reviews, "", ""]), "utf-8-sig")
    rows = list(map(json.loads, run("batch.py", tmp_path / "reviews.txt").splitlines()))
    assert [row["review"] for row in rows] == reviews
    assert rows[0]["sentiment"] == "positive"
    assert "maximum context length" in rows[1]["error"]
    assert rows[2]["sentiment"] in ("positive", "negative")


def test_tool_loop_calls_the_function_and_ends_with_an_answer():
    first, _, answer = run("tool_loop.py", REAL_MODEL).partition("\n")
    assert re.fullmatch(r'\[get_temperature \{"city": ?"Paris"\} -> 21 degrees Celsius\]', first)
    assert "21" in answer
