"""The `hybridrl` command. Each module here is one subcommand: parsing and printing only."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from hybridrl.errors import HybridRLError
from hybridrl.monitoring.messages import show_messages
from hybridrl.terminal import printable

COMMANDS = {
    "train": "Train a policy, or resume the run in run.dir.",
    "launch": "Form a cluster and train on it. Run the same command on every node.",
    "plan": "Check a recipe, and print its layout and memory.",
    "data": "Print each row of a data set as it is understood.",
    "score": "Score the responses in a file.",
    "eval": "Evaluate a model or a checkpoint.",
    "export": "Turn a checkpoint into a Hugging Face folder.",
    "report": "Write a run's report.html, or compare several runs.",
    "doctor": "Check that this machine can train.",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:8}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="hybridrl",
        description="Reinforcement learning for language models.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hybridrl {version('hybridrl')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse_args(argv[:1]).command
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(prog=f"hybridrl {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv[1:])
    return exit_status_of(lambda: command.run(arguments))


def exit_status_of(action: Callable[[], object]) -> int:
    """Run `action`. Print an expected failure as a short message, and return the exit status."""
    show_messages()
    try:
        action()
    except HybridRLError as error:
        print(printable(f"hybridrl: {error}"), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader (`head`, say) has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
