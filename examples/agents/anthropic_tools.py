"""A tool loop written for Anthropic's client, with the policy in place of Anthropic's model.

pip install anthropic
hybridrl train examples/agents/anthropic_tools.yaml
"""

import operator
from typing import Any

import anthropic

SYSTEM = "Use the calculator for each step. End with 'The answer is' and a number."
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATOR = {
    "name": "calculate",
    "description": "Work out one step of arithmetic.",
    "input_schema": {
        "type": "object",
        "properties": {
            "left": {"type": "number"},
            "operation": {"type": "string", "enum": list(OPERATIONS)},
            "right": {"type": "number"},
        },
        "required": ["left", "operation", "right"],
    },
}
MOST_CALLS = 8


def result_of(use: anthropic.types.ToolUseBlock) -> dict[str, Any]:
    """Answer one call. Sampling is not held to the schema, so its input may be anything."""
    result = {"type": "tool_result", "tool_use_id": use.id}
    if use.name != CALCULATOR["name"]:
        return result | {"content": f"Error: there is no tool {use.name!r}.", "is_error": True}
    try:
        left, right = float(use.input["left"]), float(use.input["right"])
        return result | {"content": f"{OPERATIONS[use.input['operation']](left, right):.12g}"}
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        return result | {"content": f"Error: {error!r}", "is_error": True}


def solve(base_url: str, api_key: str, question: str) -> str:
    """Return the model's last words, which the recipe's reward judges."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    with anthropic.Anthropic(
        base_url=base_url.removesuffix("/v1"),  # This client adds it.
        api_key=api_key,
        open_telemetry=False,
    ) as client:
        for _ in range(MOST_CALLS):
            reply = client.messages.create(
                model="policy",
                system=SYSTEM,
                tools=[CALCULATOR],
                messages=messages,
                max_tokens=4096,
            )
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            results = [result_of(block) for block in reply.content if block.type == "tool_use"]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    return ""
