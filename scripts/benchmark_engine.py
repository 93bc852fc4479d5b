"""Times an engine on a step's responses, beside a baseline.

    python scripts/benchmark_engine.py --data gsm8k/train.jsonl [--against CHECKOUT]
    python scripts/benchmark_engine.py --data gsm8k/train.jsonl --engine sglang --beside vllm

The baseline is the same engine fed one group at a time, the engine of another checkout, or another
engine. Each side has a process of its own. They take turns, and the result is the median of the
rounds' ratios. It uses a GPU if there is one.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda:0" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with a `question`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="transformers", help="a value of rollout.engine")
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--beside", metavar="ENGINE", help="another engine, which is timed")
    baseline.add_argument("--against", type=Path, help="another checkout, whose engine is timed")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--max-sequences", type=int, default=1024 if GPU else 128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    return parser.parse_args()


def serve(
    driver: Connection, checkout: Path, name: str, by_group: bool, options: argparse.Namespace
) -> None:
    """Generate the step's responses whenever asked, and answer with the seconds and the tokens."""
    sys.path.insert(0, str(checkout.resolve()))
    from hybridrl.backends.engine import Request
    from hybridrl.backends.hf.files import locate
    from hybridrl.core.sampling import seed_of

    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    folder = locate(options.model, "--model", weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = read_prompts(options.data, options.prompts, tokenizer)
    longest = max(map(len, prompts)) + options.new_tokens
    sequences = min(options.max_sequences, options.prompts * options.samples)
    engine = start_loaded(name, folder, longest, tokenizer.eos_token_id, sequences)

    async def sample(requests: list[Request]) -> int:
        engine.resume()
        return sum(len(x.tokens) for x in await asyncio.gather(*map(engine.generate, requests)))

    def generate(requests: list[Request]) -> int:
        return asyncio.run(sample(requests))

    groups = [
        [
            Request(f"{i}.{n}", prompt, options.new_tokens, seed_of(i, n))
            for n in range(options.samples)
        ]
        for i, prompt in enumerate(prompts)
    ]
    generate([Request("warm-up", prompts[0], min(2, options.new_tokens), 0)])
    engine.clear_cache()
    driver.send("ready")
    clock = cpu_seconds if options.cpu_time else time.perf_counter
    while driver.recv():
        start = clock()
        tokens = sum(map(generate, groups if by_group else [list(itertools.chain(*groups))]))
        engine.clear_cache()  # As between steps, when the cache is given up.
        driver.send((clock() - start, tokens))
    engine.close()


def start_loaded(name: str, folder: str, longest: int, stop: int, sequences: int) -> Any:
    """Start an engine with a cache in which all its sequences fit, and send it the weights."""
    from hybridrl.backends import selection
    from hybridrl.backends.engine import EngineSettings
    from hybridrl.backends.hf.meta_model import ModelSource
    from hybridrl.backends.hf.names import stored_tensors, to_checkpoint
    from hybridrl.backends.hf.shape import shape_of
    from hybridrl.backends.weight_sync.protocol import WeightSender, WeightStream

    if name not in selection.ENGINES:
        sys.exit(f"There is no engine {name}. Use one of {', '.join(selection.ENGINES)}.")
    source, dtype = ModelSource(folder), str(DTYPE).removeprefix("torch.")
    kind = selection.ENGINES[name](shape_of(source), GPU, dtype, longest, 1, {})
    if obstacle := kind.why_unavailable() or kind.why_unsuited():
        sys.exit(f"{obstacle}.")
    cache = kind.least_cache_bytes() + kind.filled_bytes(sequences, sequences, 0, longest)
    sizes: dict[str, Any] = {"kv_cache_bytes": cache, "max_sequences": sequences}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.source, own = source, stored_tensors(model)
    tensors = list(to_checkpoint(model, lambda key, _: own[key].detach().to(DEVICE), DTYPE))
    settings = EngineSettings(source, DEVICE, DTYPE, longest, (stop,), **sizes)
    engine = selection.start_engine(name, settings)
    sender = WeightSender(selection.transport_for(DEVICE), DEVICE, 2**26, timeout_s=600)
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send, tensors)
        engine.update_weights(WeightStream([sender.endpoint]), 0)
        sending.result()
    return engine


def cpu_seconds() -> float:
    """Count this process's time, with that of any processes in which its engine runs."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in children)


def read_prompts(path: Path, count: int, tokenizer: Any) -> list[list[int]]:
    with path.open() as lines:
        questions = [json.loads(line)["question"] for line in itertools.islice(lines, count)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def main() -> None:
    options, context = parse(), multiprocessing.get_context("spawn")
    if options.against and not (options.against / "hybridrl").is_dir():
        sys.exit(f"--against: {options.against} has no folder hybridrl. Give a checkout's root.")
    other = options.against or options.beside
    baseline, ours = (
        str(other or "one group at a time"),
        options.engine if options.beside else "together",
    )
    kinds = {
        baseline: (options.against or ROOT, options.beside or options.engine, not other),
        ours: (ROOT, options.engine, False),
    }
    sides = {}
    for name, kind in kinds.items():
        sides[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *kind, options), daemon=True).start()
        theirs.close()
    try:
        for side in sides.values():
            side.recv()
    except EOFError:  # It has said why.
        sys.exit(1)
    print(
        f"{options.prompts} prompts x {options.samples} samples of up to {options.new_tokens} "
        f"tokens, on {torch.cuda.get_device_name() if GPU else f'{options.threads} CPU threads'}"
    )
    ratios = []
    for number in range(options.rounds):
        rates = {}
        for name in reversed(sides) if number % 2 else sides:
            sides[name].send(True)
            seconds, tokens = sides[name].recv()
            rates[name] = tokens / seconds
            print(f"{name}: {tokens} tokens in {seconds:.1f} s, {rates[name]:.0f}/s", flush=True)
        ratios.append(rates[ours] / rates[baseline])
    for side in sides.values():
        side.send(False)
    print(
        f"Median ratio {statistics.median(ratios):.2f}x, from {min(ratios):.2f}x to "
        f"{max(ratios):.2f}x in {options.rounds} rounds"
    )


if __name__ == "__main__":
    main()
