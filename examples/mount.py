"""Mount Triolet's routes and page under /llm, beside a quart-trio app of your own.

Run ``python examples/mount.py [PORT]`` and open http://127.0.0.1:8000/llm/.
"""

import sys

import trio
from hypercorn.config import Config
from hypercorn.middleware.dispatcher import TrioDispatcherMiddleware
from hypercorn.trio import serve
from quart_trio import QuartTrio

import triolet
import triolet.http


def create_site(runtime):
    site = QuartTrio(__name__)

    @site.get("/capital/<country>")
    async def capital(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        reply = await runtime.generate(messages, max_tokens=32, temperature=0)
        return {"answer": reply.text}

    return site


async def main(port="8000"):
    async with triolet.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        # The first prefix that matches wins, and the empty one matches everything.
        mounts = {"/llm": triolet.http.create_app(runtime), "": create_site(runtime)}
        await serve(TrioDispatcherMiddleware(mounts), Config.from_mapping(bind=f"127.0.0.1:{port}"))


trio.run(main, *sys.argv[1:])
