"""A small agent: a chat model that calls `search` as a tool, and streams its answer.

Pack the two models that search.py names, and a third:

v2serve pack chat --handler generation --model HuggingFaceTB/SmolLM2-135M-Instruct
v2serve start &
python examples/search/agent.py "How many people live in Oslo?"

This model is small enough to run anywhere, and does little more than repeat what it found. A larger one answers better.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import openai
import pydantic
from search import search

MAX_SEARCHES = 3


class Search(pydantic.BaseModel):
    """Finds the documents that answer a question."""

    query: str = pydantic.Field(description="The question, word for word", max_length=80)


def answer(url: str, question: str, model: str, say: Callable[[str], object]) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    tools = [openai.pydantic_function_tool(Search, name="search")]
    # A small model would answer from memory, so the first search is required. The last turn must answer.
    choices: list[Any] = ["required", *["auto"] * (MAX_SEARCHES - 1), "none"]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        for choice in choices:
            options = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 100}
            stream = client.chat.completions.create(model=model, messages=messages, tools=tools, stream=True, **options)
            text, call = "", {"id": "", "name": "", "arguments": ""}
            for delta in (chunk.choices[0].delta for chunk in stream):
                text += delta.content or ""
                say(delta.content or "")
                for part in delta.tool_calls or []:
                    call["id"] += part.id or ""
                    call["name"] += part.function.name or ""
                    call["arguments"] += part.function.arguments or ""
            if not call["id"]:
                break
            call_id, query = call.pop("id"), json.loads(call["arguments"])["query"]
            say(f"[searching for {query!r}]\n")
            found = "\n".join(document for _, document in search(url, query))
            calls = [{"id": call_id, "type": "function", "function": call}]
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": found})
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--model", default="chat")
    arguments = parser.parse_args()
    answer(arguments.url, arguments.question, arguments.model, lambda text: print(text, end="", flush=True))
    print()
