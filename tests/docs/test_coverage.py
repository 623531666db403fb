"""The reference names all that the program has, and the manual's commands are ones that exist."""

import inspect
import re
import shlex

import attrs
import click
import pytest

import triolet
import triolet.asgi
import triolet.http
from tests import ROOT
from tests.docs.pages import PAGES, Page
from triolet._cli import main

COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}
MODULES = triolet, triolet.asyncio, triolet.sync, triolet.http, triolet.asgi


def undocumented(names, page):
    """Return those of *names* that this page of the reference doesn't have in backticks."""
    quoted = Page(ROOT / "docs/reference" / page).quoted
    assert names
    return {name for name in names if not re.search(rf"(?<![\w/-]){name}(?![\w/-])", quoted)}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_its_flags_are_documented(name):
    flags = {flag for each in COMMANDS[name].params for flag in each.opts if flag.startswith("--")}
    assert undocumented({f"triolet {name}", *flags}, "flags.md") == set()


def test_every_route_is_documented(tiny_checkpoint):
    with triolet.sync.open_runtime(tiny_checkpoint) as runtime:
        rules = triolet.http.create_app(runtime).url_map.iter_rules()
    paths = {re.sub("<.*?>", "ID", each.rule) for each in rules}
    assert undocumented({path for path in paths if path != "/assets/ID"}, "api.md") == set()


def public_members(kind):
    """The methods, properties and fields that Triolet gave a class."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("triolet")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return {name for name in names if not name.startswith("_")}


def test_every_public_name_is_documented():
    exported = [(name, getattr(module, name)) for module in MODULES for name in module.__all__]
    classes = [value for _, value in exported if inspect.isclass(value)]
    classes += [field.type for field in attrs.fields(triolet.Statistics)]
    functions = triolet.open_runtime, triolet.http.create_app
    names = {name for name, _ in exported}.union(
        *map(public_members, classes), *(inspect.signature(each).parameters for each in functions)
    )
    assert undocumented(names, "python.md") == set()


def command_lines(code):
    """Yield the arguments of each ``triolet`` command in a shell script."""
    start = r"(?:^|\| )(?:\w+=\S+ )*(?:\.venv/bin/)?triolet "
    for line in re.findall(rf"{start}(.*)", code.replace("\\\n", " "), re.MULTILINE):
        yield shlex.split(re.split(r" [|<>&]", line)[0], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_command_lines_have_only_flags_that_exist(page):
    for snippet in page.snippets("sh"):
        for name, *arguments in command_lines(snippet.code):
            if not name.startswith("-"):
                command = COMMANDS[name]
                command.make_parser(click.Context(command)).parse_args(
                    [each for each in arguments if each != "--help"]
                )
