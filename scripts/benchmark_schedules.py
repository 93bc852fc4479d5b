"""Compares the rollout schedules on the same devices, and times the router by itself.

    python scripts/benchmark_schedules.py [tail] [reward] [driver]

  tail    sampled tokens trained a second, when one response in sixteen is ten times as long
  reward  the time until a tiny model's reward on a copying task reaches 0.8
  driver  the router's time for an episode, over 64 and 640 replicas that take none

`tail` and `reward` need vLLM, two devices, and an otherwise idle machine.
"""

import argparse
import copy
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from hybridrl import Pending
from hybridrl.cluster.object_store import Handle
from hybridrl.core.config.reward import RewardSettings
from hybridrl.core.episode import Episode
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams
from hybridrl.rollout.buffer import Backlog, RolloutBuffer
from hybridrl.rollout.router import Router, RoutingLimits
from hybridrl.rollout.scoring import Scoring
from hybridrl.rollout.source import Position
from hybridrl.tasks.rewards import Score, Scorer
from hybridrl.workers.generator import GeneratorReport
from hybridrl.workers.rewards import ScorerReport

REWARDS = Path(__file__).with_name("benchmark_reward.py")
STALENESS = 3
SCHEDULES: dict[str, dict[str, int]] = {
    "synchronous": {},
    "colocated, stale": {"rollout.max_staleness": STALENESS},
    "dedicated, stale": {"rollout.max_staleness": STALENESS, "rollout.devices": 1},
}
LETTERS = "abcdefghijklmnop"
SHORT, LONG = 16, 160


def new_model(words: list[str], folder: Path, layers: int, width: int) -> Any:
    """A random Llama whose first word ends a response. Its tokenizer is saved at once."""
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}go"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=words[0], chat_template=template
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        initializer_range=0.08 if layers == 2 else 0.02,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


@torch.no_grad()
def save_long_tailed_model(folder: Path) -> None:
    """Its weights make it count down to the end: from LONG once in 16 times, else from SHORT.

    Each number has two spellings, so that responses differ, and their rewards too.
    """
    counts = [f"{count}{spelling}" for count in range(1, LONG) for spelling in "xy"]
    words, width = ["end", "go", *LETTERS, *counts], 256
    model = new_model(words, folder, 8, width)
    codes = torch.linalg.qr(torch.randn(width, width)).Q * math.sqrt(width)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight.zero_()
    embedding[1] = 1000 * codes[0]  # So large that the layers add next to nothing.
    head[0] = 30 * codes[1] / width
    for place, word in enumerate(counts, len(words) - len(counts)):
        count = int(word[:-1])
        embedding[place] = 1000 * codes[count]
        head[place] = 30 * codes[count + 1] / width
        if odds := {SHORT - 1: 15, LONG - 1: 1}.get(count):
            head[place] += (30 + math.log(odds)) * codes[0] / width
    model.save_pretrained(folder)


def train(folder: Path, name: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    rows = [{"prompt": f"{a} {b}", "answer": b} for a in LETTERS[4:7] for b in LETTERS[:4]]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {
        "model.path": folder,
        "data.train": folder / "data.jsonl",
        "rollout.engine": "vllm",
        "cluster.devices": 2,
        "scoring.processes": 1,
        "run.dir": folder / name,
        **settings,
        **SCHEDULES[name],
    }
    command = [sys.executable, "-m", "hybridrl", "train", *(f"{k}={v}" for k, v in keys.items())]
    if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(ended.stderr[-3000:])
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


def tail(folder: Path, measured: int = 20) -> None:
    save_long_tailed_model(folder)
    edge = STALENESS + 1  # Steps in which the pipeline fills, and in which it drains.
    settings = {
        "reward": f"{REWARDS}:varied",
        "rollout": f"{{prompts_per_step: 8, group_size: 4, max_new_tokens: {2 * LONG}}}",
        "train": f"{{steps: {measured + 2 * edge}, lr: 1e-9}}",
    }
    columns = ["staleness/mean", "idle/trainer", "idle/generator", "response/length", "time/step"]
    print(f"{'':18}{'tokens/s':>10}{'ratio':>8}" + "".join(f"{name:>17}" for name in columns))
    first = None
    for name in SCHEDULES:
        lines = train(folder, name, settings)[edge:-edge]
        rate = sum(x["tokens/sampled"] for x in lines) / sum(x["time/step"] for x in lines)
        first = first or rate
        means = "".join(f"{sum(x[key] for x in lines) / len(lines):17.2f}" for key in columns)
        print(f"{name:18}{rate:10.0f}{rate / first:7.2f}x{means}", flush=True)


def reward(folder: Path) -> None:
    new_model(["end", "go", *LETTERS, *"0123456789"], folder, 2, 64).save_pretrained(folder)
    settings = {
        "reward": f"{REWARDS}:copies",
        "rollout": "{prompts_per_step: 8, group_size: 16, max_new_tokens: 4}",
        "train": "{steps: 50, lr: 1e-3}",
    }
    print(f"{'':18}{'steps':>8}{'seconds':>10}  to a mean reward of 0.8 over three steps")
    for name in SCHEDULES:
        lines = train(folder, name, settings)
        rewards = [line["reward/mean"] for line in lines]
        steps = next((n for n in range(3, len(lines)) if sum(rewards[n - 3 : n]) >= 2.4), None)
        seconds = sum(line["time/step"] for line in lines[:steps])
        print(f"{name:18}{steps or 'never':>8}{seconds:10.1f}", flush=True)


class StandIns(list[None]):
    """Workers whose calls end one at a time, in the order in which they were made."""

    def __init__(self, ranks: int, calls: deque[Callable[[], None]], work: Any) -> None:
        super().__init__([None] * ranks)
        self._calls, self._work = calls, work

    def advance(self, rank: int, given: Sequence[Any]) -> Pending[Any]:
        future: Future[Any] = Future()
        call: Any = SimpleNamespace(future=future)
        self._calls.append(lambda: future.set_result(self._work(given)))
        return Pending([call], None, future.result)


def scheduling_s(replicas: int, episodes: int, group_size: int = 8) -> float:
    """Return the router's and the buffer's CPU time for each episode."""
    episode = Episode.of([1] * 384, [False] * 128 + [True] * 256).header()
    per_step = 2 * replicas
    steps, calls = episodes // (per_step * group_size), deque[Callable[[], None]]()
    prompts: Any = [Prompt([], tokens=[1] * 128)] * (steps * per_step)
    backlog = Backlog(per_step, STALENESS, steps, Position())
    buffer = RolloutBuffer(prompts, backlog, SamplingParams(max_new_tokens=256, n=group_size), 0)

    def sampled(tasks: Any) -> GeneratorReport:
        headers = [(request.id, copy.copy(episode)) for request, _ in tasks]
        return GeneratorReport(headers, Handle(()), 0, 0)

    def scored(arrivals: Any) -> ScorerReport:
        scores = [(key, Score(0.0)) for each in arrivals for key in each.keys]
        return ScorerReport(scores, [x.keys[0] for y in arrivals for x in y.tasks], Handle(()), [])

    generators: Any = StandIns(replicas, calls, sampled)
    rewards: Any = StandIns(replicas // 8, calls, scored)
    scoring, nodes = Scoring(Scorer([RewardSettings(name="format")])), range(replicas // 8)
    router = Router(generators, rewards, buffer, scoring, RoutingLimits(256), [*nodes] * 8)
    for rank in range(replicas):
        router.note_weights(rank)
    start = time.process_time()
    for step in range(1, steps + 1):
        buffer.begin(step)
        while not buffer.is_complete():
            router.dispatch(step - 1)
            calls.popleft()()
            router.collect()
        buffer.take()
    return (time.process_time() - start) / episodes


def driver(_: Path, episodes: int = 30_720) -> None:
    pairs = [[scheduling_s(replicas, episodes) for replicas in (64, 640)] for _ in range(5)]
    ratios = sorted(many / few for few, many in pairs)
    cost_us = 1e6 * statistics.median(few for few, _ in pairs)
    print(
        f"{cost_us:.0f} µs an episode with 64 replicas, and "
        f"{statistics.median(ratios):.2f} times that with 640 ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def main() -> None:
    parts = {"tail": tail, "reward": reward, "driver": driver}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        if name not in parts:
            parser.error(f"{name} is not one of {', '.join(parts)}")
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))  # type: ignore[operator]


if __name__ == "__main__":
    main()
