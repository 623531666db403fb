"""Talk to ``triolet serve`` with the official client: ``python examples/openai_client.py [URL]``.

For a server that has an ``--api-key``, set ``TRIOLET_API_KEY``.
"""

import os
import sys

import openai

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("TRIOLET_API_KEY") or "none")

# Leaving the block closes the connection, and that alone stops the server's work.
with client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    stream=True,
) as stream:
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
