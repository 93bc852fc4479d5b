import argparse
from pathlib import Path

from hybridrl import run_files
from hybridrl.errors import InputError
from hybridrl.monitoring.report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run's folder")
    parser.add_argument(
        "--output", type=Path, help="default: report.html, or comparison.html, in the first RUN_DIR"
    )


def run(arguments: argparse.Namespace) -> None:
    if any("://" in each for each in arguments.run_dirs):
        raise InputError(
            "RUN_DIR: a report is made from a local folder, not from a URL. Name the run's "
            "run.dir, or download the report.html that the run keeps at its URL."
        )
    first, *others = folders = [Path(each) for each in arguments.run_dirs]
    target = arguments.output or first / ("comparison.html" if others else run_files.REPORT)
    try:
        write_report(folders, target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Use --output FILE.") from None
    print(target)
