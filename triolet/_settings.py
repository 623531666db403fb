"""Every setting, once. Flags, ``TRIOLET_*`` variables and keywords are all made from these."""

from __future__ import annotations

import contextlib
import math
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from triolet._checks import check_integer
from triolet._errors import StartupError
from triolet._units import parse_seconds, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_OTHER_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "warn": "warning"}

S = TypeVar("S", bound=attrs.AttrsInstance)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "TRIOLET_" + name.upper()


def is_given(value: object) -> bool:
    """Whether this is a value from a command line, and not that of a flag that was left out."""
    return value not in (None, ())


def read_variable(name: str) -> str | None:
    """An empty variable is unset, except that a key that went missing must not open the server."""
    value = os.environ.get(variable(name))
    return value if value or name == "api_key" else None


def from_environment(kind: type[S], given: Mapping[str, Any] | None = None) -> S:
    """Take each setting from *given*, or else from its variable, or else its default."""
    values = {}
    for name in attrs.fields_dict(kind):
        value = (given or {}).get(name)
        values[name] = value if is_given(value) else read_variable(name)
    return kind(**values)


def choose_model(given: str | None = None) -> str:
    """Return the model that a command was given, or else its variable's, or else the default."""
    return (read_variable("model") or DEFAULT_MODEL) if given is None else given


def _setting(parse: Callable[[Any], Any], default: object, metavar: str, meaning: str) -> Any:
    def convert(value: object, field: attrs.Attribute[Any]) -> object:
        value = default if value is None else value
        try:
            return None if value is None else parse(value)
        except (ValueError, TypeError) as error:
            raise StartupError(f"{flag(field.name)} is wrong: {error}") from None

    return attrs.field(
        default=None,
        repr=metavar not in ("KEY", "URL"),  # Secrets.
        converter=attrs.Converter(convert, takes_field=True),
        metadata={"metavar": metavar, "help": meaning, "default": default},
    )


def _integer(low: int, high: float = math.inf) -> Callable[[object], int]:
    def parse(value: object) -> int:
        is_digits = re.fullmatch(r"[0-9]+", text := str(value).strip())
        return check_integer("it", int(text) if is_digits else text, low, high)

    return parse


def _choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = str(value).strip().lower().removeprefix("torch.")
        name = _OTHER_NAMES.get(name, name)
        if name not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return name

    return parse


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name := str(value)):
        raise ValueError(f"{value!r} is not one of auto, cpu, cuda, cuda:N")
    return name


def _revision(value: object) -> str:
    if not re.fullmatch(r"\w[\w.+@-]*(/\w[\w.+@-]*)*", name := str(value)):
        raise ValueError(f"{value!r} is not the name of a branch, a tag or a commit")
    return name


def _switch(value: object) -> bool:
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return _choice(*yes, *no)(value) in yes


def _timeout(value: str | float) -> float:
    if (seconds := parse_seconds(value)) == 0:
        raise ValueError("0 would cut every request; write never to turn it off")
    return seconds


def _api_key(value: object) -> str:
    if not re.fullmatch(r"[!-~]+", key := str(value).strip()):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def _folder(value: str | os.PathLike[str]) -> str:
    if not (path := os.fsdecode(value)) or "\0" in path:
        raise ValueError(f"{path!r} is not the name of a folder")
    return path


def _model(value: str | os.PathLike[str]) -> str:
    if not (name := os.fsdecode(value)) or "\0" in name:
        raise ValueError(f"{name!r} is not the name of a model")
    return name


def _served_name(value: object) -> str:
    name = str(value).strip()
    if not (name.isprintable() and 0 < len(name) <= 256):
        raise ValueError(f"{name[:40]!r} is not a name of 1 to 256 printable characters")
    return name


def _cache_url(value: object) -> str:
    """No error quotes the URL, which may hold a password."""
    url = re.sub(r"^valkey", "redis", str(value).strip())
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        is_tcp = url.startswith(("redis://", "rediss://")) and parts.hostname and parts.port != 0
        is_whole = not parts.fragment and "@" not in parts.path + parts.query
        if is_whole and is_tcp and re.fullmatch(r"/?[0-9]*", parts.path):
            return url
        if is_whole and url.startswith("unix://") and parts.path:
            return url
    raise ValueError(
        "write it like redis://[[user]:password@]host[:port][/database], rediss://... for TLS or "
        "unix:///path, and percent-encode the password"
    )


def _origins(value: str | list[str] | tuple[str, ...]) -> tuple[str, ...]:
    text = value if isinstance(value, str) else ",".join(value)
    origins = tuple(origin.lower().rstrip("/") for origin in text.replace(",", " ").split())
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
            raise ValueError(f"{origin!r} is not an origin; write it like https://example.com or *")
    return origins


@attrs.frozen(kw_only=True)
class RuntimeSettings:
    """Says how to load a model, and how much its runtime may take on."""

    revision: str | None = _setting(
        _revision, None, "NAME", "A branch, tag or commit of a model on the hub. Default: main."
    )
    served_model_name: str | None = _setting(
        _served_name, None, "NAME", "The name that replies carry. Default: MODEL."
    )
    device: str = _setting(_device, "auto", "NAME", "auto, cpu, cuda or cuda:N.")
    dtype: str = _setting(
        _choice("auto", "bfloat16", "float16", "float32"),
        "auto",
        "NAME",
        "auto, bfloat16, float16 or float32.",
    )
    threads: int | None = _setting(
        _integer(1, 1024), None, "N", "Compute threads. Default: the cores that it may use."
    )
    backend: str = _setting(
        _choice("auto", "torch", "cpu", "triton", "transformers"),
        "auto",
        "NAME",
        "auto, torch, cpu, triton or transformers.",
    )
    quantize: str | None = _setting(_choice("int8"), None, "int8", "Quantize weights at load.")
    no_speculate: bool = _setting(_switch, False, "", "Turn speculation off.")
    draft_model: str | None = _setting(
        _model, None, "MODEL", "A small model with the same vocabulary, for speculation."
    )
    embedding_model: str | None = _setting(
        _model, None, "MODEL", "A sentence-transformers model, for /v1/embeddings."
    )
    rerank_model: str | None = _setting(_model, None, "MODEL", "A cross-encoder, for /v1/rerank.")
    max_image_tokens: int = _setting(
        _integer(0),
        2048,
        "N",
        "What one image may become; a larger one is scaled down. 0: no images.",
    )
    max_context: int | None = _setting(
        _integer(2), None, "N", "Tokens of a prompt and its reply. Default: the model's."
    )
    chat_template: str | None = _setting(
        os.fspath,
        None,
        "FILE",
        "A Jinja or JSON file, or Jinja text, to replace the model's template.",
    )
    memory_budget: int | None = _setting(
        parse_size,
        None,
        "SIZE",
        "Ceiling on resident memory. Default: the model, and half of what is free beyond it.",
    )
    gpu_memory_budget: int | None = _setting(
        parse_size, None, "SIZE", "Ceiling on device memory. Default: nine tenths of what is free."
    )
    cache_size: int | None = _setting(
        parse_size, None, "SIZE", "Ceiling on cached prefixes. Default: the whole KV pool."
    )
    cache_ttl: float = _setting(parse_seconds, "10m", "TIME", "A prefix's life since its last use.")
    cache_dir: str | None = _setting(_folder, None, "FOLDER", "Keep prefixes on disk too, here.")
    cache_dir_size: int = _setting(parse_size, "10GiB", "SIZE", "Ceiling on those on disk.")
    cache_url: str | None = _setting(
        _cache_url, None, "URL", "Share prefixes through this Valkey or Redis: redis://host:port."
    )
    cache_timeout: float = _setting(
        _timeout, "1s", "TIME", "How long a request waits for the disk or for Valkey."
    )
    max_running: int = _setting(_integer(1), 64, "N", "Replies computed at a time.")
    max_waiting: int = _setting(_integer(0), 256, "N", "Requests queued; beyond that, 429.")
    request_timeout: float = _setting(
        _timeout, "never", "TIME", "One deadline over queue, prefill and decode."
    )
    stall_timeout: float = _setting(
        _timeout, "60s", "TIME", "Patience with a client that reads nothing."
    )

    def __attrs_post_init__(self) -> None:
        if self.draft_model and self.no_speculate:
            raise StartupError(
                "--draft-model is for speculation, which --no-speculate turns off; leave out one "
                "of them"
            )


@attrs.frozen(kw_only=True)
class AccessSettings:
    """Says which clients may use the HTTP routes, and how long those keep what they are sent."""

    api_key: str | None = _setting(_api_key, None, "KEY", "Require this key of clients.")
    cors_origin: tuple[str, ...] = _setting(
        _origins, (), "ORIGIN", "Let pages from this origin call the API. May be repeated."
    )
    response_ttl: float = _setting(
        parse_seconds, "1h", "TIME", "A stored response's life since its last use; 0 stores none."
    )


@attrs.frozen(kw_only=True)
class ServerSettings:
    """Says where the server listens, and how it treats connections."""

    host: str = _setting(str, "127.0.0.1", "HOST", "The address to listen on.")
    port: int = _setting(_integer(0, 65535), 8000, "PORT", "The port; 0 picks a free one.")
    drain_timeout: float = _setting(
        parse_seconds, "25s", "TIME", "How long replies may go on after SIGTERM."
    )


@attrs.frozen(kw_only=True)
class LogSettings:
    """Says what a process that is Triolet's own logs, and in which form."""

    log_level: str = _setting(
        _choice("debug", "info", "warning", "error", "critical"),
        "info",
        "NAME",
        "debug, info, warning, error or critical.",
    )
    log_format: str = _setting(_choice("text", "json"), "text", "NAME", "text or json.")


FIELDS = {
    field.name: field
    for kind in (RuntimeSettings, AccessSettings, ServerSettings, LogSettings)
    for field in attrs.fields(kind)
}
