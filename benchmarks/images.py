"""Race Triolet against other servers on pictures, by turns, and see how it shares and stops.

A rival is NAME=COMMAND, where the shell command serves the same model on 127.0.0.1:{port}. Each
round has a new picture, as a JPEG file, with a number drawn in it.
"""

import argparse
import base64
import http.client
import io
import json
import random
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from statistics import median
from urllib.parse import urlsplit

import attrs
import numpy as np
import trio
from PIL import Image, ImageDraw

from benchmarks._harness import Verdicts, bystander, post, spread, token_gaps, watched_server
from benchmarks.compare import named_command, running, wait_for_first_token

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "Which number is written in this picture?", "What colour is the text?"
PARTS = "race", "leave", "share"
FIRST_TARGET, SECOND_TARGET = 1.5, 10
MAX_EXTRA_TOKENS = 0.01  # Servers may write the marks between an image's tiles differently.


@attrs.frozen
class Picture:
    number: int
    url: str

    @classmethod
    def draw(cls, size):
        """The background is smooth, with some grain, so that the file has a photograph's size."""
        number = random.randrange(1000, 10000)
        rng = np.random.default_rng(number)
        colours = Image.fromarray(rng.integers(150, 245, size=(6, 8, 3), dtype=np.uint8))
        grain = rng.integers(10, size=(size[1], size[0], 1), dtype=np.uint8)
        image = Image.fromarray(np.asarray(colours.resize(size)) + grain)
        centre = size[0] / 2, size[1] / 2
        ImageDraw.Draw(image).text(centre, str(number), "black", anchor="mm", font_size=size[0] / 8)
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return cls(number, f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")

    def request(self, question):
        image = {"type": "image_url", "image_url": {"url": self.url}}
        return {
            "messages": [{"role": "user", "content": [image, {"type": "text", "text": question}]}],
            "max_tokens": 16,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


@attrs.frozen
class Answer:
    seconds: float  # Until the first token.
    text: str
    num_prompt_tokens: int


def ask(port, picture, question):
    body, arrivals, text = json.dumps(picture.request(question)), [], ""
    started = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", body)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                arrivals.append(time.perf_counter())
                text += piece
    return Answer(arrivals[0] - started, text, event["usage"]["prompt_tokens"])


def race(check, ports, size, rounds):
    """Ask each server two questions about each picture, in requests of their own."""
    firsts, seconds = {name: [] for name in ports}, {name: [] for name in ports}
    pictures = [Picture.draw(size) for _ in range(rounds)]
    for turn, picture in enumerate(pictures):
        for name in list(ports)[:: (-1) ** turn]:
            for answers, question in zip((firsts, seconds), QUESTIONS, strict=True):
                answers[name].append(ask(ports[name], picture, question))
                print(name, answers[name][-1], file=sys.stderr)
    for name in ports:
        first, second = (median(it.seconds for it in each[name]) for each in (firsts, seconds))
        pairs = zip(pictures, firsts[name], strict=True)
        num_read = sum(str(picture.number) in answer.text for picture, answer in pairs)
        print(f"{name}: {first:.2f} s, then {second:.3f} s; read {num_read} of {rounds} numbers")

    def ratio(slower, faster):
        return median(a.seconds / b.seconds for a, b in zip(slower, faster, strict=True))

    ours, *rivals = ports
    for rival in rivals:
        own, other = (firsts[name][0].num_prompt_tokens for name in (ours, rival))
        check(abs(other / own - 1) <= MAX_EXTRA_TOKENS, f"prompt tokens: {own}, {rival} {other}")
        sooner = ratio(firsts[rival], firsts[ours])
        check(sooner >= FIRST_TARGET, f"the first token, times sooner than {rival}: {sooner:.2f}")
    sooner = ratio(firsts[ours], seconds[ours])
    check(
        sooner >= SECOND_TARGET, f"the second question, times sooner than the first: {sooner:.1f}"
    )


def leave(server, size, count):
    """Hang up while the tower is at work, and see how long the server goes on."""
    waits, burnt = [], []
    for _ in range(count):
        request = post("/v1/chat/completions", Picture.draw(size).request(QUESTIONS[0]))
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request)
            time.sleep(random.uniform(0.5, 1))
        left, before = time.perf_counter(), server.cpu_seconds()
        start = len(server.log)
        while "cancelled" not in server.log[start:]:
            assert time.perf_counter() < left + 10, "the request was not cancelled"
            time.sleep(0.001)
        waits.append(time.perf_counter() - left)
        time.sleep(0.2)
        burnt.append(server.cpu_seconds() - before)
    print("from hanging up until the request has ended:", spread(waits))
    print("CPU time after hanging up:", spread(burnt))


def share(server, size):
    """Show what a picture does to another reply, and that reply to the picture."""
    with bystander(token_gaps, server) as gaps:
        time.sleep(2)
    print("gaps between a reply's tokens, alone:", spread(gaps))
    picture = Picture.draw(size)
    with bystander(token_gaps, server) as gaps:
        answer = ask(server.port, picture, QUESTIONS[0])
    print("the same, beside a picture:", spread(gaps))
    print(f"that picture's first token: {answer.seconds:.2f} s")


def start_rival(stack, command):
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process, url = stack.enter_context(running(command, log))
    trio.run(wait_for_first_token, process, url)
    return urlsplit(url).port


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--flags", default="", help="more flags for triolet serve")
    parser.add_argument("--rival", type=named_command, action="append", default=[])
    parser.add_argument("--size", type=int, nargs=2, default=(1600, 1200))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    size, flags = tuple(arguments.size), f"--no-speculate --memory-budget 2GiB {arguments.flags}"
    with Verdicts() as check, ExitStack() as stack:
        server = stack.enter_context(watched_server(arguments.model, flags))
        print(f"memory at the start: {server.memory():.0f} MiB")
        if "race" in arguments.parts:
            rivals = {name: start_rival(stack, command) for name, command in arguments.rival}
            race(check, {"Triolet": server.port} | rivals, size, arguments.rounds)
        if "leave" in arguments.parts:
            leave(server, size, 5 * arguments.rounds)
        if "share" in arguments.parts:
            share(server, size)
        server.check_survived(check)


if __name__ == "__main__":
    main()
