"""Every link of the manual leads somewhere, and every page can be found."""

from urllib.parse import unquote, urlsplit

import pytest

from tests import ROOT
from tests.docs.pages import PAGES, Page


def local_links(page):
    """Yield each relative link, with its file and its anchor."""
    for link in page.links:
        parts = urlsplit(link)
        if not parts.scheme:
            path = page.path.parent / unquote(parts.path) if parts.path else page.path
            yield link, path.resolve(), unquote(parts.fragment)


def broken_links(page):
    return [
        link
        for link, path, anchor in local_links(page)
        if not path.exists() or (anchor and anchor not in Page(path).anchors)
    ]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_images_and_anchors_exist(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {path for _, path, _ in local_links(Page(ROOT / "README.md"))} | {ROOT / "README.md"}
    assert [str(page) for page in PAGES if page.path not in linked] == []


def test_every_image_is_shown():
    linked = {path for page in PAGES for _, path, _ in local_links(page)}
    assert set(ROOT.glob("docs/images/*")) - linked == set()


def test_a_missing_file_image_or_anchor_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text(
        "# The `/x` routes\n## Twice\n## Twice\n"
        "[good](#the-x-routes) [good](a.md#twice-1) [good](https://example.com/#elsewhere)\n\n"
        "| [bad](b.md) | ![bad](c.png) | [bad](a.md#twice-2) |\n| --- | --- | --- |\n"
    )
    assert broken_links(Page(tmp_path / "a.md")) == ["b.md", "c.png", "a.md#twice-2"]
