"""One episode of a `verifiers` environment, as a program that `environment.command` runs.

verifiers 0.4 needs openai below 3, so it gets a virtual environment of its own:

python -m venv .venv-verifiers
.venv-verifiers/bin/pip install "verifiers==0.4.*"
hybridrl train examples/agents/verifiers_command.yaml

The row comes on standard input, and the reward that verifiers gives goes to a file. Keep `runtime`
and `client` below: by default verifiers uses Prime Intellect's hosted sandboxes and models.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["ChatHarness"]  # verifiers looks here for a module's harness.

REMINDER = r"Give the final answer as \boxed{number}."


class ProblemData(vf.TaskData):
    answer: str


class Problem(vf.Task[ProblemData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return vf.verify_boxed_math_answer(trace.last_reply, self.data.answer)

    @vf.reward(weight=0.1)
    async def needs_no_reminder(self, trace: vf.Trace) -> float:
        return float(trace.num_turns == 1)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Calls the model from this process. verifiers' `null` harness would first download uv."""

    NEEDS_CONTAINER = EXECUTES_CODE = False
    SUPPORTS_RESUME = True

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        # `endpoint` is verifiers' own local server, which records the call and passes it on.
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            messages = [message_to_wire(each) for each in data.prompt]
            await client.chat.completions.create(model=ctx.model, messages=messages)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def play(row: dict[str, Any]) -> vf.Trace:
    """Put the row's problem to the model, and remind it once if it boxes no answer."""
    config = vf.AgentConfig(
        model="policy",
        client=vf.EvalClientConfig(
            base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"
        ),
        harness={"id": __name__},
        runtime=vf.SubprocessConfig(),
    )
    number = row["answer"].rpartition("####")[2].strip()  # GSM8K's is a worked solution.
    problem = Problem(ProblemData(prompt=row["prompt"], answer=number))
    async with vf.make_agent(config).interaction(problem) as interaction:
        first = await interaction.turn()
        if not (first.terminated or vf.extract_boxed_answer(first.last_reply, strict=True)):
            await interaction.turn(REMINDER)
    return interaction.trace


def main() -> None:
    trace = asyncio.run(play(json.load(sys.stdin)))
    if not trace.ok:  # verifiers records an error and does not raise it. The reward is then 0.
        sys.exit(f"verifiers failed: {trace.last_error}")
    Path(os.environ["HYBRIDRL_REWARD_FILE"]).write_text(str(trace.reward))


if __name__ == "__main__":
    main()
