import random

import pytest

# Writes the pieces, and returns the HTML without a link's fixed attributes or a code block's frame.
RENDER = """async ([pieces, end]) => {
    const { Markdown } = await import("./assets/markdown.js");
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    for (const piece of pieces) markdown.write(piece);
    if (end) markdown.end();
    return root.innerHTML
        .replaceAll(' target="_blank" rel="noopener noreferrer"', "")
        .replace(/<figure>.*?<code>(.*?)<.code><.pre><.figure>/gs, "<pre>$1</pre>");
}"""

WHOLE = {
    "a\nb\n\nc": "<p>a<br>b</p><p>c</p>",
    "a\r\n\r\nb": "<p>a</p><p>b</p>",
    "# A\n## B ##\n###### C#\n#d": "<h3>A</h3><h4>B</h4><h6>C#</h6><p>#d</p>",
    "*a* **b** _c_ ~~d~~": "<p><em>a</em> <strong>b</strong> <em>c</em> <del>d</del></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "*a**b**c*": "<p><em>a<strong>b</strong>c</em></p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    "**Note:** a": "<p><strong>Note:</strong> a</p>",
    "2 * 3 * 4, snake_case_name": "<p>2 * 3 * 4, snake_case_name</p>",
    "**a `b [c": "<p>**a `b [c</p>",
    r"\*a\* \d": r"<p>*a* \d</p>",
    "`*a* <b>` `` ` ``": "<p><code>*a* &lt;b&gt;</code> <code>`</code></p>",
    "42": "<p>42</p>",
    "a\n\n---\n* * *": "<p>a</p><hr><hr>",
    "```py\n# a\n\n  *b*\n```\nc": "<pre># a\n\n  *b*</pre><p>c</p>",
    "````\n```\n````": "<pre>```</pre>",
    "~~~\na": "<pre>a</pre>",
    "- a\n  - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n4. b\n\nc": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><p>c</p>',
    "1. a\n  - b": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li></ol>",
    "1. a\n   ```\n    b\nc\n   ```": "<ol><li><p>a</p><pre> b\nc</pre></li></ol>",
    "> a\nb\n> > c\n\nd": (
        "<blockquote><p>a<br>b</p><blockquote><p>c</p></blockquote></blockquote><p>d</p>"
    ),
    "| a | b |\n|---|--:|\n| *c* | d\\|e |\nf": (
        '<table><tr><th>a</th><th class="right">b</th></tr>'
        '<tr><td><em>c</em></td><td class="right">d|e</td></tr></table><p>f</p>'
    ),
    "a\nb | c\n- | -\nd | e": (
        "<p>a</p><table><tr><th>b</th><th>c</th></tr><tr><td>d</td><td>e</td></tr></table>"
    ),
    "|x| is its size": "<p>|x| is its size</p>",
    "[*a*](https://a.test/b_(c))": '<p><a href="https://a.test/b_(c)"><em>a</em></a></p>',
    "(http://a.test/b_c).": '<p>(<a href="http://a.test/b_c">http://a.test/b_c</a>).</p>',
    "<mailto:a@b.test>": '<p><a href="mailto:a@b.test">mailto:a@b.test</a></p>',
    "![a](https://a.test/b.png)": '<p><a href="https://a.test/b.png">a</a></p>',
    '[a](http://a.test/"onclick=b)': '<p><a href="http://a.test/&quot;onclick=b">a</a></p>',
    "[a](JavaScript:b) [c](data:d) [e](//f)": "<p>[a](JavaScript:b) [c](data:d) [e](//f)</p>",
    "a[0] and b[1]": "<p>a[0] and b[1]</p>",
    "<b>&amp;</b>": "<p>&lt;b&gt;&amp;amp;&lt;/b&gt;</p>",
}

HALF_FINISHED = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a *": "<p>a </p>",
    "a `b *c": "<p>a <code>b *c</code></p>",
    "a [b](https://c": "<p>a b</p>",
    "a\n##": "<p>a</p>",
    "a\n1.": "<p>a</p>",
    "a\n``": "<p>a</p>",
    "```\na\n``": "<pre>a</pre>",
    "| a | b": "<table><tr><th>a</th><th>b</th></tr></table>",
    "| a |\n| :-": "<table><tr><th>a</th></tr></table>",
}


@pytest.fixture(scope="module")
def tab(_real_server, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(_real_server.url)
        yield page


@pytest.mark.parametrize("text", WHOLE)
def test_markdown_is_drawn_the_same_whole_and_a_character_at_a_time(tab, text):
    assert tab.evaluate(RENDER, [[text], True]) == WHOLE[text]
    assert tab.evaluate(RENDER, [list(text), True]) == WHOLE[text]


def test_any_mix_of_marks_ends_up_the_same_however_it_arrives(tab):
    marks = [*"*_`|>-#[]()\\:\n\n\n a\t", "**", "~~", "```", "1. ", "- ", "\n|-|\n", "](http://a)"]
    choose = random.Random(0).choices
    texts = [choose(marks, k=30) for _ in range(500)]
    render_all = f"(cases) => Promise.all(cases.map({RENDER}))"
    in_pieces = tab.evaluate(render_all, [[pieces, True] for pieces in texts])
    assert in_pieces == tab.evaluate(render_all, [[["".join(pieces)], True] for pieces in texts])


@pytest.mark.parametrize("text", HALF_FINISHED)
def test_half_finished_markdown_shows_no_marks(tab, text):
    assert tab.evaluate(RENDER, [list(text), False]) == HALF_FINISHED[text]


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "a *b*\n\n"), ("", "word "), ("```\n", "a = 1\n"), ("", "- a\n"), ("", "| a |\n")],
)
def test_a_write_redraws_only_the_end_of_a_long_reply(tab, start, piece):
    measure = """async ([start, piece]) => {
        const { Markdown } = await import("./assets/markdown.js");
        const root = document.createElement("div");
        const markdown = new Markdown(root);
        markdown.write(start + piece.repeat(10_000));
        const observer = new MutationObserver(() => {});
        observer.observe(root, { childList: true, subtree: true });
        markdown.write(piece);
        const added = observer.takeRecords().flatMap((record) => [...record.addedNodes]);
        return added.map((node) => node.textContent).join("").length;
    }"""
    assert 0 < tab.evaluate(measure, [start, piece]) <= 4096


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "a*b ", "[", "[a](", "`a ``", "|"])
def test_a_model_stuck_on_one_mark_does_not_break_the_page(tab, piece):
    assert "the end" in tab.evaluate(RENDER, [[piece * 5000, "\n\nthe end"], True])
