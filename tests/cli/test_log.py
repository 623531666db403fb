"""The log of a process that is Triolet's own, as text and as JSON."""

import json
import re
import subprocess
import sys

import httpx

from tests.servers import eventually, running_server

# All the ways in which Python and its libraries write to standard error.
NOISE = """
import logging, sys, threading, warnings
from triolet._cli._flags import running_command

class Doomed:
    def __del__(self):
        raise OSError("in clean-up")

with running_command({"log_level": sys.argv[1], "log_format": sys.argv[2]}):
    from huggingface_hub.utils import logging as hub_logging
    hub_logging.get_logger("huggingface_hub.noise").warning("from the hub")
    logging.getLogger("library").info("chatter")
    logging.getLogger("triolet").info("one\\nINFO two\\r\\x1b\\u2028")
    warnings.warn("a warning")
    print("a", "print", file=sys.stderr)
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    Doomed()
    raise KeyError("uncaught")
"""


def errors_of(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
    assert (result.returncode, result.stdout) == (1, b"")
    return result.stderr.decode()


def parse(log):
    return [json.loads(line) for line in log.splitlines()]


def test_every_line_is_json_whoever_wrote_it():
    entries = parse(errors_of("-c", NOISE, "info", "json"))
    assert [(each["level"], each["logger"]) for each in entries] == [
        ("warning", "huggingface_hub.noise"),
        ("info", "triolet"),
        ("warning", "py.warnings"),
        ("warning", "stderr"),
        ("error", "triolet"),
        ("error", "triolet"),
        ("critical", "triolet"),
    ]
    assert entries[1]["message"] == "one\nINFO two\r\x1b\u2028"
    assert entries[3]["message"] == "a print"
    causes = [each["traceback"].splitlines()[-1].partition(":")[0] for each in entries[4:]]
    assert causes == ["ZeroDivisionError", "OSError", "KeyError"]
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}\+00:00", entries[0]["time"])


def test_levels_and_that_no_message_passes_for_two_in_text():
    quiet, verbose = (errors_of("-c", NOISE, level, "text") for level in ("ERROR", "debug"))
    assert not re.search("chatter|one|from the hub|a warning", quiet.partition("a print")[0])
    assert " INFO chatter\n" in verbose
    assert " INFO one\n  INFO two\\r\\x1b\\u2028\n" in verbose
    assert verbose.count("from the hub") == 1


def test_a_start_that_fails_says_why_in_json(monkeypatch):
    monkeypatch.setenv("TRIOLET_PROT", "80")
    monkeypatch.setenv("TRIOLET_LOG_FORMAT", "json")
    warning, error = parse(errors_of("-m", "triolet", "serve", "--port=eighty"))
    assert warning["message"].endswith("the nearest is TRIOLET_PORT")
    assert (error["level"], error["message"][:15]) == ("critical", "--port is wrong")


def test_a_server_logs_the_fields_of_its_requests_as_keys(tiny_checkpoint):
    with running_server(tiny_checkpoint, "--log-format=json") as server:
        for max_tokens in 2, "many":
            body = {"prompt": "Hi", "max_new_tokens": max_tokens}
            httpx.post(f"{server.url}/v1/completions", json=body)
        eventually(lambda: "rejected" in server.log)
        *start, completed, rejected = parse(server.log)
    assert {each["level"] for each in start} == {"info"}
    assert (completed["event"], completed["completion_tokens"]) == ("request", 2)
    assert completed["total_ms"] >= completed["ttft_ms"] > 0
    assert rejected.items() >= {
        ("route", "/v1/completions"),
        ("status", 400),
        ("field", "max_new_tokens"),
        ("ttft_ms", None),
    }
