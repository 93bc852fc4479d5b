"""The `hybridrl` command. This package only parses arguments and prints."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from hybridrl.cli.commands import COMMANDS
from hybridrl.cluster.signals import stop_on_signals
from hybridrl.core.collector import collect_rarely
from hybridrl.core.errors import HybridRLError
from hybridrl.core.processes import STOP_SIGNALS
from hybridrl.core.terminal import ReaderLeft, guarded_output, printable
from hybridrl.outputs.monitoring.display import show_messages


def main(argv: Sequence[str] | None = None) -> int:
    if is_program := argv is None:
        collect_rarely()
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:8}{command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="hybridrl",
        description="Reinforcement learning for language models.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hybridrl {version('hybridrl')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse_args(argv[:1]).command

    def run() -> None:
        # A run's result is its folder. What the other commands print is all that they give.
        with guarded_output(results=name not in ("train", "launch")), stop_on_signals():
            command = COMMANDS[name]
            command(argparse.ArgumentParser(f"hybridrl {name}", None, command.__doc__), argv[1:])

    status = exit_status_of(run)
    if status > 128 and is_program:  # A further signal must not change it while Python exits.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    return status


def exit_status_of(action: Callable[[], object]) -> int:
    """Run `action`. Print an expected failure as a short message, and return the exit status."""
    show_messages()
    with guarded_output():
        try:
            action()
        except HybridRLError as error:
            if not isinstance(error, ReaderLeft):
                print(printable(f"hybridrl: {error}"), file=sys.stderr)
            return error.exit_status
        except KeyboardInterrupt:
            return 130
    return 0
