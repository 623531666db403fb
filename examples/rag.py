"""Answer a question from some notes: retrieve, rerank and chat, all against one server.

triolet serve --embedding-model sentence-transformers/all-MiniLM-L6-v2 \\
    --rerank-model cross-encoder/ms-marco-MiniLM-L6-v2
python examples/rag.py [URL]
"""

import sys

import numpy as np
import openai

QUESTION = "What is the name of the ferry to Skarra?"
NOTES = [
    "The bakery on Skarra opens at seven, and is closed on Mondays.",
    "Tickets for the boat are sold at the harbour office.",
    "The ferry to Skarra is called the Osprey.",
    "The lighthouse was built in 1871, and can be climbed in summer.",
    "Puffins nest on the northern cliffs from April to August.",
    "The island's only bus meets every ferry.",
]

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")


def embed(texts):
    response = client.embeddings.create(model="any", input=texts)
    return np.array([each.embedding for each in response.data])


# This model's vectors have a length of 1, so their product is their cosine.
similarities = embed(NOTES) @ embed([QUESTION])[0]
candidates = [NOTES[index] for index in np.argsort(-similarities)[:4]]

# A rerank model reads the question and a note together. That is slower, but more exact.
body = {"query": QUESTION, "documents": candidates, "top_n": 2}
results = client.post("/rerank", body=body, cast_to=object)["results"]
for result in results:
    print(f"{result['relevance_score']:6.2f}  {result['document']['text']}")

sources = "\n".join(result["document"]["text"] for result in results)
reply = client.chat.completions.create(
    model="any",
    messages=[{"role": "user", "content": f"{sources}\n\n{QUESTION}"}],
    temperature=0,
    max_tokens=40,
)
print(f"\n{reply.choices[0].message.content}")
