"""A user's agents, for tiny models. They use nothing of hybridrl."""

import asyncio
import ctypes
import functools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import openai

LOOK = {"type": "function", "function": {"name": "look", "description": "Read the secret."}}


def user(text):
    return {"role": "user", "content": text}


@functools.cache
def connections():
    """Each new pool would read the system's certificates, which takes longer than an episode."""
    return openai.DefaultHttpxClient()


def asker(api, base_url, api_key):
    """A function from messages to the reply's text and its count of tokens."""
    if api == "messages":
        import anthropic

        client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=api_key)
    else:
        client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=connections())

    def chat(messages):
        said = client.chat.completions.create(model="x", messages=messages, max_tokens=5, stop="7")
        return said.choices[0].message.content, said.usage.completion_tokens

    def responses(messages):
        *events, end = client.responses.create(model="x", input=messages, stream=True)
        text = "".join(x.delta for x in events if x.type == "response.output_text.delta")
        return text, end.response.usage.output_tokens

    def messages(messages):
        with client.messages.stream(model="x", messages=messages, max_tokens=5) as stream:
            return "".join(stream.text_stream), stream.get_final_message().usage.output_tokens

    return {"chat": chat, "responses": responses, "messages": messages}[api]


def forks(base_url, api_key, prompt, api="chat"):
    """It forks its history and then discards it. Its reward is the usage that it was told."""
    ask, counts = asker(api, base_url, api_key), []

    def reply(*messages):
        text, count = ask(list(messages))
        counts.append(count)
        return {"role": "assistant", "content": text}

    first = reply(*prompt)
    second = reply(*prompt, first, user("1"))
    reply(*prompt, first, user("2"))
    last = reply(*prompt, first, user("1"), second, user("3"))
    reply(user(f"4 {last['content']}"))
    return sum(counts)


async def at_once(prompt, answer, **row):
    """It finds the endpoint in the usual variables, and leaves the judging to the recipe."""
    async with openai.AsyncOpenAI() as client:
        calls = (client.chat.completions.create(model="x", messages=prompt) for _ in range(3))
        said = await asyncio.gather(*calls)
    return " ".join([answer, *sorted(each.choices[0].message.content for each in said)])


def secret(base_url, api_key, prompt, seed):
    """Only the tool tells the secret, so it takes two calls."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=connections())
    messages = list(prompt)
    wanted = random.Random(seed).choice("WXYZ")

    def ask():
        said = client.chat.completions.create(model="x", messages=messages, tools=[LOOK])
        return said.choices[0].message

    said = ask()
    if looked := bool(said.tool_calls):
        messages += [
            said,
            {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": wanted},
        ]
        said = ask()
    return looked * (0.25 + ((said.content or "").split()[-1:] == [wanted]))


async def fragile(base_url, api_key, prompt, answer):
    """The row's answer says how it fails."""
    if answer == "silent":
        return 1
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        said = await client.chat.completions.create(model="x", messages=prompt)
        while answer == "endless":
            await client.chat.completions.create(model="x", messages=prompt, max_tokens=1)
    if answer == "crash":
        ctypes.string_at(0)
    if answer == "waits":
        await asyncio.sleep(600)
    if answer == "blocks":
        time.sleep(600)
    if answer == "eats":
        subprocess.run([sys.executable, "-c", "meal = b'x' * 2**29; import time; time.sleep(600)"])
    odd = {"nan": float("nan"), "none": None}
    return odd[answer] if answer in (*odd, "raises") else said.usage.completion_tokens


if __name__ == "__main__":
    row = json.load(sys.stdin)
    assert os.environ["HYBRIDRL_PROMPT"] == row["prompt"][-1]["content"]
    count = forks(None, None, row["prompt"])
    Path(os.environ["HYBRIDRL_REWARD_FILE"]).write_text(f"{count}\n")
