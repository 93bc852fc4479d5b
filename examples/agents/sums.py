"""An agent that knows nothing of training: it calls any server of OpenAI's API.

It has the model write each step's sum, works the sum out itself, and asks for the next.
"""

import re

import openai

SYSTEM = "Write one sum for each change in the story. The user works it out. Then give the answer."
SOLVED = [
    "Mia has 25 hats. Mia sells 3. Then Mia buys 11 more. How many hats does Mia have now?",
    *("Mia sells 3: 25 - 3", "22", "Then Mia buys 11 more: 22 + 11", "33", "The answer is 33."),
    "Tom has 30 toys. Tom finds 10 more. Then Tom loses 1. How many toys does Tom have now?",
    *("Tom finds 10 more: 30 + 10", "40", "Then Tom loses 1: 40 - 1", "39", "The answer is 39."),
]
MOST_CALLS = 4


def solve(base_url: str, api_key: str, question: str) -> str:
    """Return the model's last words, which the recipe's reward judges."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": SYSTEM}]
    for number, text in enumerate([*SOLVED, question]):
        messages.append({"role": "assistant" if number % 2 else "user", "content": text})
    for _ in range(MOST_CALLS):
        reply = client.chat.completions.create(model="any", messages=messages, max_tokens=24)
        said = reply.choices[0].message.content
        if not (found := re.search(r"(\d{1,9}) ([-+]) (\d{1,9})$", said)):
            break
        result = int(found[1]) + int(found[2] + found[3])
        messages.append({"role": "assistant", "content": said})
        messages.append({"role": "user", "content": str(result)})
    return said
