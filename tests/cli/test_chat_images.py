"""``/image``, with paths as terminals paste them."""

import base64

import pytest
from PIL import Image

from triolet import TrioletError
from triolet._cli._chat._images import find_paths, read_image

NAME = "Zoë's shot (1)\N{NARROW NO-BREAK SPACE}PM.png"


@pytest.mark.parametrize(
    "typed",
    [
        f"HOME/{NAME}",
        f"~/{NAME}",
        f'"HOME/{NAME}"',
        f'"~/{NAME}"',
        "'HOME/Zoë'\\''s shot (1)\N{NARROW NO-BREAK SPACE}PM.png'",
        "HOME/Zoë\\'s\\ shot\\ \\(1\\)\N{NARROW NO-BREAK SPACE}PM.png",
        "file://HOME/Zo%C3%AB%27s%20shot%20(1)%E2%80%AFPM.png",
    ],
)
def test_a_path_is_found_however_it_was_pasted(tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / NAME).touch()
    assert find_paths(typed.replace("HOME", str(tmp_path))) == [tmp_path / NAME]


def test_several_files_can_be_dropped_and_a_missing_one_is_named_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.png").touch()
    assert [path.name for path in find_paths(r"a\ b.png 'c d.png'")] == ["a b.png", "c d.png"]
    assert [path.name for path in find_paths("my cat.png")] == ["my cat.png"]


def test_a_file_is_told_by_its_content_or_refused_with_the_cause(tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "really-a-jpeg.png", "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"
    assert read_image(path) == {"type": "image_url", "image_url": {"url": url}}
    (tmp_path / "notes.png").write_text("Dear diary")
    for name, cause in ("notes.png", "not an image"), ("", "a directory"), ("gone", "No such file"):
        with pytest.raises(TrioletError, match=cause):
            read_image(tmp_path / name)
