"""Let a model call functions, with no event loop: ``python examples/tool_loop.py [MODEL]``.

The default model makes the call, but is too small to word an answer. Name one trained for tools.
"""

import sys

import triolet.sync


def get_temperature(city: str) -> str:
    """Get the current temperature in a city.

    Args:
        city: The name of the city.
    """
    degrees = {"Paris": 21, "Oslo": 9}.get(city)
    return f"There is no station in {city}." if degrees is None else f"{degrees} degrees Celsius"


TOOLS = {tool.__name__: tool for tool in [get_temperature]}
MAX_ROUNDS = 2


def answer(call):
    try:
        result = TOOLS[call.name](**call.parsed)
    except triolet.ParseError as error:  # The model may do better once it has read this.
        result = str(error)
    print(f"[{call.name} {call.arguments} -> {result}]")
    return {"role": "tool", "tool_call_id": call.id, "content": result}


with triolet.sync.open_runtime(*sys.argv[1:2]) as runtime:
    chat = runtime.conversation(
        tools=list(TOOLS.values()), parallel_tool_calls=False, temperature=0, max_tokens=64
    )
    # A small model has to be made to start with a call.
    reply = chat.generate("What is the temperature in Paris?", tool_choice="required")
    rounds = 0
    while reply.tool_calls:
        rounds += 1
        results = [answer(call) for call in reply.tool_calls]
        reply = chat.generate(results, tool_choice="auto" if rounds < MAX_ROUNDS else "none")
    print(reply.text)
