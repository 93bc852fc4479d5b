"""Two agents of the OpenAI Agents SDK, both played by the policy. One hands off to the other.

pip install openai-agents
hybridrl train examples/agents/hand_off.yaml

A hand-off changes the system prompt and the tools, so the episode forks there. Every reply, on
either branch, is trained with the episode's reward.
"""

import operator
from typing import Literal

import agents
import openai

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MOST_CALLS = 8


@agents.function_tool
def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Work out one step of arithmetic."""
    return f"{OPERATIONS[operation](left, right):.12g}"


SOLVER = agents.Agent(
    name="solver",
    handoff_description="Solves word problems with a calculator.",
    instructions="Use the calculator for each step. End with 'The answer is' and a number.",
    tools=[calculate],
)
TRIAGE = agents.Agent(
    name="triage",
    instructions="Hand off any question that needs arithmetic. Answer the others yourself.",
    handoffs=[SOLVER],
)


async def solve(base_url: str, api_key: str, question: str) -> str:
    """Return the last agent's reply, which the recipe's reward judges."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = agents.RunConfig(
            model=agents.OpenAIResponsesModel("policy", client),
            tracing_disabled=True,  # Otherwise the SDK uploads each conversation to OpenAI.
            tool_not_found_behavior="return_error_to_model",
        )
        try:
            result = await agents.Runner.run(
                TRIAGE, question, max_turns=MOST_CALLS, run_config=config
            )
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            # The SDK raises the second when a reply is cut at rollout.max_new_tokens. Both are
            # wrong answers. Uncaught they would be failures, and too many of those stop the run.
            return ""
    return result.final_output
