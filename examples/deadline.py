"""Two kinds of deadline: Trio's own keeps what came in time, and ``timeout=`` raises."""

import trio

import triolet


async def main():
    async with triolet.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        with trio.move_on_after(1) as scope:
            async with runtime.stream("Once upon a time", ignore_eos=True) as stream:
                async for chunk in stream:
                    print(chunk.text, end="", flush=True)
        if scope.cancelled_caught:
            print(f"\n[out of time, {runtime.statistics().blocks.leased} blocks leased]")

        try:
            await runtime.generate("Once upon a time", ignore_eos=True, timeout=0.25)
        except triolet.DeadlineError as error:
            print(f"[{error}]")


trio.run(main)
