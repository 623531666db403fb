import html
import random

import pytest

# Writes the pieces, and returns the HTML without a link's fixed attributes or a code block's frame.
RENDER = """async ([pieces, end]) => {
    const { Markdown } = await import("./assets/markdown/blocks.js");
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    for (const piece of pieces) markdown.write(piece);
    if (end) markdown.end();
    return root.innerHTML
        .replaceAll(' target="_blank" rel="noopener noreferrer"', "")
        .replaceAll(' tabindex="0"', "")
        .replace(/<figure>.*?<code>(.*?)<.code><.pre><.figure>/gs, "<pre>$1</pre>");
}"""

WHOLE = {
    "a\nb\n\nc": "<p>a<br>b</p><p>c</p>",
    "a\r\n\r\nb": "<p>a</p><p>b</p>",
    "# A\n## B ##\n###### C#\n#d": "<h3>A</h3><h4>B</h4><h6>C#</h6><p>#d</p>",
    "*a* **b** _c_ ~~d~~": "<p><em>a</em> <strong>b</strong> <em>c</em> <del>d</del></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    '(**a**), "*b*"; **c**-d **e:**f': (
        '<p>(<strong>a</strong>), "<em>b</em>"; <strong>c</strong>-d <strong>e:</strong>f</p>'
    ),
    "**`a`** **(b)** **$5**": (
        "<p><strong><code>a</code></strong> <strong>(b)</strong> <strong>$5</strong></p>"
    ),
    " **a**/**b**": "<p><strong>a</strong>/<strong>b</strong></p>",
    "这是**重点**。": "<p>这是<strong>重点</strong>。</p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    "**Note:** a": "<p><strong>Note:</strong> a</p>",
    "2 * 3 * 4, snake_case_name": "<p>2 * 3 * 4, snake_case_name</p>",
    "**a `b [c": "<p>**a `b [c</p>",
    "`*a* <b>` `` ` ``": "<p><code>*a* &lt;b&gt;</code> <code>`</code></p>",
    "42": "<p>42</p>",
    "a\n\n---\n* * *": "<p>a</p><hr><hr>",
    "```py\n# a\n\n  *b*\n```\nc": "<pre># a\n\n  *b*</pre><p>c</p>",
    "````\n```\n````": "<pre>```</pre>",
    "~~~\na": "<pre>a</pre>",
    "- a\n  - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n7. b": '<ol><li value="3"><p>a</p></li><li value="7"><p>b</p></li></ol>',
    "* a\n\t+ b": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>",
    "- a\n\n    *b*": "<ul><li><p>a</p><p><em>b</em></p></li></ul>",
    "a\n\n    *b*\n\n\n\t- c\n\nd": (
        '<p>a</p><pre class="indented"><code>    *b*\n\n\n\t- c</code></pre><p>d</p>'
    ),
    "def f():\n    # a\n    return b": (
        '<p>def f():</p><pre class="indented attached"><code>    # a\n    return b</code></pre>'
    ),
    "if a:\n  # b\n  c": "<p>if a:<br>  # b<br>  c</p>",
    "1. a\n  - b": '<ol><li value="1"><p>a</p><ul><li><p>b</p></li></ul></li></ol>',
    "1. a\n   ```\n    b\nc\n   ```": '<ol><li value="1"><p>a</p><pre> b\nc</pre></li></ol>',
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
    "| a |\n|-|\n| `b || c` |": (
        "<table><tr><th>a</th></tr><tr><td><code>b || c</code></td></tr></table>"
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

NOT_MARKDOWN = [
    "2*3*4 = 24",
    "x**2 + y**2",
    "(a+b)*(c+d)*(e+f) and a[i]*b[j]*c[k]",
    "__init__ and __str__",
    "_private, a_b_c and x_{i} + y_{j}",
    "f(*args, **kwargs) and g(*a)*2",
    "char *a, **b; /* c */",
    "*.py, src/**/*.js and lib.*",
    'use "*" or "*"',
    "a password of ****",
    r"C:\*.txt, \\host\_share and \d+\.\d*",
    r"\(a\) and \[b\]",
    ">>> 1 + 1",
    ">= 5",
    "+ 3",
    "|x| + |y|",
    "~5 or ~6",
    "长*宽*高",
    "42.",
    "3628800. That is 10!",
    "*",
]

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
    "| a |\n|-|\n| b": "<table><tr><th>a</th></tr><tr><td>b</td></tr></table>",
}


@pytest.fixture(scope="module")
def tab(_server, launch):
    with launch("chromium").new_context() as context:
        page = context.new_page()
        page.goto(_server.url)
        yield page


@pytest.mark.parametrize("text", WHOLE)
def test_markdown_is_drawn_the_same_whole_and_a_character_at_a_time(tab, text):
    assert tab.evaluate(RENDER, [[text], True]) == WHOLE[text]
    assert tab.evaluate(RENDER, [list(text), True]) == WHOLE[text]


@pytest.mark.parametrize("text", NOT_MARKDOWN)
def test_arithmetic_code_and_paths_keep_every_character(tab, text):
    assert tab.evaluate(RENDER, [list(text), True]) == f"<p>{html.escape(text, quote=False)}</p>"


def test_any_mix_of_marks_ends_up_the_same_however_it_arrives(tab):
    marks = [*"*_`|>-#[]()\\:\n\n\n a\t", "**", "~~", "```", "1. ", "- ", "\n|-|\n", "](http://a)"]
    marks += ["\n    ", "> "]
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
    [
        ("", "a *b*\n\n"),
        ("", "word "),
        ("```\n", "a = 1\n"),
        ("", "- a\n"),
        ("| a |\n|-|\n", "| a |\n"),
        ("", "    a\n"),
    ],
)
def test_a_write_redraws_only_the_end_of_a_long_reply(tab, start, piece):
    measure = """async ([start, piece]) => {
        const { Markdown } = await import("./assets/markdown/blocks.js");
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
