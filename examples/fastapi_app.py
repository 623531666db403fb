"""Stream replies to a browser from FastAPI. Closing the page stops the model's work.

pip install fastapi uvicorn
python examples/fastapi_app.py [PORT]    # and open http://127.0.0.1:8000
"""

import json
import sys
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse

import triolet.asyncio

PAGE = """<!doctype html>
<meta charset="utf-8">
<title>Triolet and FastAPI</title>
<link rel="icon" href="data:,">
<form><input name="question" aria-label="Question" size="60" required> <button>Ask</button></form>
<p id="reply" style="white-space: pre-wrap"></p>
<script type="module">
  const reply = document.getElementById("reply");
  let source;
  document.forms[0].onsubmit = (event) => {
    event.preventDefault();
    source?.close(); // That is all it takes to stop the previous reply.
    reply.textContent = "";
    source = new EventSource(`/reply?${new URLSearchParams(new FormData(event.target))}`);
    source.onmessage = ({ data }) => reply.append(JSON.parse(data));
    source.addEventListener("done", () => source.close());
    source.onerror = () => {
      source.close();
      reply.append(" [The reply failed.]");
    };
  };
</script>
"""


@asynccontextmanager
async def lifespan(app):
    async with triolet.asyncio.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        app.state.runtime = runtime
        yield


app = FastAPI(lifespan=lifespan)


async def open_stream(request: Request, question: str, max_tokens: int = 256):
    """FastAPI enters a dependency before the response, and leaves it however the response ends."""
    messages = [{"role": "user", "content": question}]
    runtime = request.app.state.runtime
    async with runtime.stream(messages, max_tokens=max_tokens, temperature=0) as stream:
        yield stream


@app.get("/reply")
async def reply(stream: Annotated[triolet.asyncio.Stream, Depends(open_stream)]):
    async def events():
        async for chunk in stream:
            yield f"data: {json.dumps(chunk.text)}\n\n"
        yield f"event: done\ndata: {stream.finish_reason}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/")
async def page():
    return HTMLResponse(PAGE)


@app.exception_handler(triolet.InvalidRequestError)
@app.exception_handler(triolet.OverloadedError)
async def refuse(request, error):
    status = 429 if isinstance(error, triolet.OverloadedError) else 400
    return JSONResponse({"detail": str(error)}, status)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
