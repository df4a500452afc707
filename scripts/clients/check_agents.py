"""Runs a tool loop of the OpenAI Agents SDK on /v1/responses, whole and streamed.

It fails unless the tool is called, its result reaches the answer, and both runs give one answer.
"""

import argparse
import asyncio
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI

QUESTION = "What is the temperature in Paris?"
DEGREES = "37"  # Only the tool tells the model this.


@agents.function_tool
def get_temperature(city: Literal["Paris", "Oslo"]) -> str:
    """Returns the temperature in a city."""
    return f"The temperature in {city} is {DEGREES} degrees."


def check(name: str, result: agents.RunResult | agents.RunResultStreaming) -> None:
    items = [item.type for item in result.new_items]
    print(f"{name}: {items}, {result.context_wrapper.usage.total_tokens} tokens")
    print(f"  {result.final_output!r}")
    if "tool_call_output_item" not in items:
        sys.exit("the tool was not called")
    if DEGREES not in result.final_output:
        sys.exit("the answer lacks the tool's result")


async def main(url: str) -> None:
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    agents.set_default_openai_client(client, use_for_tracing=False)
    agents.set_tracing_disabled(True)  # Otherwise the SDK uploads each run to OpenAI.
    agent = agents.Agent(
        name="Forecaster",
        instructions="Answer with what the tool tells you.",
        model=(await client.models.list()).data[0].id,
        tools=[get_temperature],
        # A small model calls no tool unasked. The SDK drops `required` after the first call.
        model_settings=agents.ModelSettings(
            tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=100
        ),
    )
    # Without this, the SDK reads the "org/" of a model's name as the name of a provider.
    provider = agents.MultiProvider(unknown_prefix_mode="model_id")
    config = agents.RunConfig(model_provider=provider)

    whole = await agents.Runner.run(agent, QUESTION, run_config=config)
    check("whole", whole)

    streamed = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
    events = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
    check("streamed", streamed)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    if not whole.final_output == streamed.final_output == text:
        sys.exit(f"the answers differ; the stream's deltas give {text!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    asyncio.run(main(parser.parse_args().url))
