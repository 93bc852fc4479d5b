"""What one episode does to its process reaches no other."""

import asyncio
import contextlib
import ctypes
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest

from hybridrl import Environment, Feedback, RunError
from hybridrl.core import redaction
from hybridrl.core.processes import STOP_SIGNALS
from hybridrl.tasks.environments import pool
from tests.runs import ROOT, wait_until
from tests.tasks.environments.scripts import Game, contents, hermes, results


async def segfault():
    ctypes.string_at(0)


async def leave():
    os._exit(3)


async def sleep():
    time.sleep(600)


async def spin():
    while True:
        pass


async def hold_the_lock():
    re.match("(a*)*b", "a" * 99)


async def swallow():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)


async def eat():
    meals = [b"x" * 10**7 for _ in range(20)]
    await asyncio.sleep(len(meals))


FAULTS = {
    segfault: "crash",
    leave: "crash",
    sleep: "timeout",
    spin: "timeout",
    hold_the_lock: "timeout",
    swallow: "timeout",
    eat: "memory",
}
BY_NAME = {each.__name__: each for each in FAULTS}


class Mischief(Environment):
    """A turn of `FAULT PLACE` makes it commit that fault in that method."""

    def __init__(self):
        self.turns, self.fault = 0, None

    async def commit(self, fault: str) -> None:
        """Misbehave."""
        await BY_NAME[fault]()

    async def step(self, text):
        self.turns += 1
        fault, _, place = text.partition(" ")
        if place == "step":
            await self.commit(fault)
        self.fault = fault if place == "close" else None
        return Feedback("Go on." if text == "on" else None, self.turns)

    async def close(self):
        if self.fault:
            await self.commit(self.fault)


def test_each_fault_ends_its_own_episode_and_is_named_with_its_stack():
    game = Game(name=Mischief, tools="commit", timeout_s=3, memory="64MiB")
    cases = [(fault, "step") for fault in FAULTS]
    cases += [(fault, place) for fault in (segfault, sleep, eat) for place in ("close", "commit")]

    async def side_by_side():
        turns = [
            hermes(place, fault=fault.__name__)
            if place == "commit"
            else f"{fault.__name__} {place}"
            for fault, place in cases
        ]
        guilty = asyncio.gather(*map(game.playing, turns))
        pauses = iter([asyncio.sleep(0), guilty])
        # Under way before the first fault, and until after the last.
        innocent = await game.playing("on", "stop", before_turn=lambda: next(pauses))
        return innocent, guilty.result()

    innocent, guilty = game.run(side_by_side())
    assert (innocent.failure, list(innocent.turn_rewards.values())) == (None, [1, 2])
    for (fault, place), transcript in zip(cases, guilty, strict=True):
        status, cause = transcript.failure
        assert status == FAULTS[fault], cause
        assert re.match(rf"The .*{place} (?s:.*)test_isolation.py.* in {fault.__name__}\n", cause)
        assert "hybridrl/tasks/isolation" not in cause and transcript.problems == [cause]
    assert contents(game.play("on", "stop")) == contents(innocent)


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_an_episode_that_crashes_before_its_first_turn_still_has_a_token(method):
    kind = type("Early", (Environment,), {method: lambda *_: os.abort()})
    transcript = Game(name=kind).play("stop")
    assert transcript.failure[0] == "crash" and sum(transcript.loss_mask) == 1
    assert f"Early.{method} crashed (Aborted), at:" in transcript.failure[1]


class Obedient(Environment):
    """Its first turn is an expression, whose value it gives back."""

    def step(self, text):
        names = {x.__name__: x for x in (os, sys, time, signal, subprocess, threading)}
        return Feedback(None if text == "stop" else str(eval(text, names)))


def value_of(game, expression, **settings):
    transcript = game.play(expression, "stop", **settings)
    assert not transcript.failure
    return transcript.turns[1]["content"]


@pytest.mark.parametrize(
    "leaving",
    [
        "threading.Thread(target=time.sleep, args=[99]).start()",
        "setattr(sys, 'hoard', b'x' * 40_000_000)",
    ],
)
def test_a_process_is_used_again_unless_its_episode_left_something_behind(leaving):
    game = Game(name=Obedient, memory="64MiB")
    first = value_of(game, "os.getpid()")
    assert value_of(game, f"{leaving} or os.getpid()") == first != str(os.getpid())
    assert value_of(game, "os.getpid()") != first


def test_a_process_that_died_while_idle_fails_no_episode():
    game = Game(name=Obedient)
    os.kill(int(value_of(game, "os.getpid()")), signal.SIGKILL)
    assert value_of(game, "6 * 7") == "42"


def test_programs_end_with_their_episode_even_as_daemons():
    game = Game(name=Obedient)
    start = "subprocess.Popen(['sleep', '600']).pid"
    daemon = "int(subprocess.getoutput('setsid sleep 600 > /dev/null 2>&1 & echo $!'))"
    for pid in map(int, [value_of(game, start), value_of(game, daemon)]):
        wait_until(lambda pid=pid: not psutil.pid_exists(pid), timeout_s=20)


def test_the_child_of_a_fork_never_answers():
    game = Game(name=Obedient)
    for ending, status in {"sys.exit(4)": 4, "'child'": 0, "1 / 0": 1}.items():
        assert value_of(game, f"os.wait()[1] >> 8 if os.fork() else {ending}") == str(status)


def test_stop_signals_to_every_process_end_no_episode():
    game, others = Game(name=Obedient), set(psutil.Process().children(recursive=True))

    async def signal_all():
        for process in set(psutil.Process().children(recursive=True)) - others:
            for number in STOP_SIGNALS:
                process.send_signal(number)

    assert value_of(game, "time.sleep(0.2) or 1", before_turn=signal_all) == "1"


def test_prints_reach_the_generators_output_and_a_full_disk_fails_none(capsys):
    game = Game(name=Obedient)
    full = "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)"
    assert value_of(game, f"[{full}, print('hello'), print('a', file=sys.stderr)][0]") == "2"
    game.close()
    assert capsys.readouterr().out == "hello\n"


def test_a_secret_that_a_program_prints_in_pieces_is_hidden(capfd, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {"made-up-key"})
    game = Game(name=Obedient)
    line = "printf 'it is made-'; sleep 0.2; printf up-key; printf ' made-up-key made' >&2"
    assert value_of(game, f"os.system({line!r})") == "0"
    game.close()
    assert capfd.readouterr().err == "it is *** *** made"


def test_episodes_past_the_most_processes_wait_off_the_clock(monkeypatch):
    monkeypatch.setattr(pool, "MOST_PROCESSES", 1)
    game = Game(name=Obedient, timeout_s=1)

    async def crowd():
        turns = "time.sleep(0.2) or os.getpid()", "stop"
        return await asyncio.gather(*(game.playing(*turns) for _ in range(8)))

    pids = [each.turns[1]["content"] for each in game.run(crowd())]
    assert len(set(pids)) == 1


def test_random_draws_follow_the_episodes_seed_and_not_its_process():
    plain, numpys = random.Random(0), np.random.default_rng(0)

    def draw() -> list:
        """Draw."""
        return [random.random(), plain.random(), numpys.random(), np.random.random()]

    def drawn(game, seeds):
        async def at_once():
            games = (game.playing(hermes("draw"), "done", seed=seed) for seed in seeds)
            return [eval(results(each)[0]) for each in await asyncio.gather(*games)]

        return game.run(at_once())

    first = drawn(Game(tools=[draw]), [1, 2, 3])
    assert len({number for each in first for number in each}) == 12
    again = Game(tools=[draw])
    assert [drawn(again, [seed])[0] for seed in (3, 2, 1)] == first[::-1]


@pytest.mark.parametrize(
    "source",
    [
        "FILE = open(__file__, 'rb', buffering=0)\ndef read(): return FILE.read(4).decode()",
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\n"
        "def read(): return POOL.submit(str, '# ab').result()\nread()",
    ],
    ids=["file", "thread"],
)
def test_code_that_a_fork_would_break_is_loaded_in_each_process(source, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(f"# ab\n{source}\ndef look() -> str:\n    'Look.'\n    return read()\n")
    game = Game(tools=f"{file}:look", timeout_s=5)

    async def at_once():
        both = asyncio.Barrier(2)
        games = (game.playing(hermes("look"), "done", before_turn=both.wait) for _ in range(2))
        return await asyncio.gather(*games)

    assert [results(each) for each in game.run(at_once())] == [["# ab"]] * 2


def test_code_that_cannot_be_loaded_there_stops_the_run(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        f"import os, threading\nassert os.getpid() == {os.getpid()}, 'only here'\n"
        "LOCK = threading.Lock()\ndef look() -> str:\n    'Look.'\n    return str(LOCK)\n"
    )
    with pytest.raises(RunError, match=r"(?s)Loading the environment raised.*only here"):
        Game(tools=f"{file}:look").play("done")


def test_when_the_host_runs_short_the_episode_whose_programs_hold_most_ends(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        textwrap.dedent(f"""
            import os, subprocess, sys, threading
            from hybridrl.tasks.isolation import fork_server

            LOCK = threading.Lock()
            if os.getpid() != {os.getpid()}:
                fork_server.spare_bytes = lambda: -1

            def run(program: str) -> int:
                "Run it."
                with LOCK:
                    return subprocess.call([sys.executable, "-c", "import time; " + program])
        """)
    )
    game = Game(tools=f"{file}:run")

    async def side_by_side():
        programs = "time.sleep(1)", "meal = b'x' * 400_000_000; time.sleep(50)"
        return await asyncio.gather(
            *(game.playing(hermes("run", program=x), "a") for x in programs)
        )

    modest, greedy = game.run(side_by_side())
    assert results(modest) == ["0"]
    assert greedy.failure[0] == "memory" and "its host ran short" in greedy.failure[1]


SCRIPT = """
    import asyncio, os, subprocess, sys, time
    from hybridrl.tasks.isolation.fork_server import ProcessLimits
    from hybridrl.tasks.isolation.supervisor import Supervisor
    import cloudpickle, functools, pickle

    {}

    async def main():
        load = functools.partial(pickle.loads, cloudpickle.dumps(handle))
        supervisor = Supervisor(load, ProcessLimits("environment", 1, 2**30, True, debug=True))
        processes = [await supervisor.start_process() for _ in range(2)]
        calls = (x.call("", n, timeout_s=1, grace_s={}) for n, x in enumerate(processes))
        print("gave", *await asyncio.gather(*calls))
        supervisor.close()

    asyncio.run(main())
"""


def owner(handler, grace_s):
    source = textwrap.dedent(SCRIPT).format(handler, grace_s)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, text=True, **pipes)


def test_breakpoints_take_turns_at_the_terminal_with_their_clocks_stopped():
    with owner("async def handle(n):\n    breakpoint()\n    return n + 40", 0) as process:
        while "(Pdb)" not in process.stdout.buffer.read1().decode():
            assert process.poll() is None
        time.sleep(1.5)
        printed, _ = process.communicate("p n + 70\nc\n" * 2, timeout=60)
    assert "70\n" in printed and "71\n" in printed and "gave 40 41" in printed


def test_processes_and_their_programs_end_with_an_owner_that_is_killed():
    start = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    with owner(f"def handle(n):\n    print({start}.pid)\n    9 ** 9 ** 9", 600) as process:
        try:
            for _ in range(2):
                int(process.stdout.readline())
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(started) == 6

    def has_ended(each):
        with contextlib.suppress(psutil.NoSuchProcess):
            return each.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, started)), timeout_s=20)
