"""`python -m tools.bench [SUITE ...]`: Markdown tables on stdout, progress on stderr."""

import argparse
import importlib
import os
import sys
import sysconfig
from pathlib import Path

from argonne.files import cache_folder
from tools.bench import machine
from tools.bench.measure import FP32, ROUNDS, BenchError

SUITES = (
    "train",
    "families",
    "stages",
    "quality",
    "recipe",
    "generate",
    "planner",
    "prepare",
    "experts",
    "layers",
    "commands",
    "finetune",
    "gpu",
)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description="Measure Argonne against its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--text", type=Path, help="UTF-8 text for the suites that read any (default: Python's source)")
    parser.add_argument("--conversations", type=Path, help="JSON Lines for finetune, which is left out without them")
    parser.add_argument(
        "--corpora", type=Path, nargs="+", default=[], help="for recipe, which tunes on the first alone"
    )
    parser.add_argument("--sizes", nargs="+", default=[], choices=("small", "toy", "vocabulary"), help="for recipe")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, no compiling: checks the harness only")
    parser.add_argument("--rounds", type=int, help="how often each contestant runs (default: 1 to 3, by suite)")
    parser.add_argument("--fp32", action="store_true", help="time training and generating in fp32 rather than bf16")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}. Choose from {', '.join(SUITES)}.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if "finetune" in options.suites and not options.conversations:
        parser.error("finetune needs --conversations FILE.")
    for path in filter(None, (options.text, options.conversations, *options.corpora)):
        try:
            if len(path.read_bytes().decode()) < 10_000:
                parser.error(f"{path} is too short to measure anything. Give at least 10,000 characters.")
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"{path} can't be read as UTF-8 text: {error}")
    return options


def python_source(work: Path) -> Path:
    """About a megabyte of the standard library: a text that every machine has."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    path = work / "python-source.txt"
    path.write_bytes(b"".join(module.read_bytes() for module in modules)[:1_100_000].decode(errors="ignore").encode())
    return path


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    if options.rounds:
        os.environ[ROUNDS] = str(options.rounds)
    if options.fp32:
        os.environ[FP32] = "1"
    work = cache_folder() / "bench"  # kept, for what the contestants compile
    work.mkdir(parents=True, exist_ok=True)
    text = (options.text or python_source(work)).absolute()
    inputs: dict[str, list[object]] = {
        "recipe": [[path.absolute() for path in options.corpora], options.sizes],
        "quality": [text],
        "prepare": [text],
        "commands": [text],
        "finetune": [options.conversations and options.conversations.absolute()],
    }
    print(f"# Benchmarks\n\n{machine.describe()} Figures are medians over the rounds, ± half their range.")
    if options.quick:
        os.environ["OMP_WAIT_POLICY"] = "passive"  # it may share the machine, where spinning threads crawl
        print("\nWith --quick the sizes are tiny, and the figures mean nothing.")
    failed = False
    for name in options.suites or SUITES[:-1]:
        if inputs.get(name) == [None]:
            print(f"{name} is left out: it needs --conversations FILE.", file=sys.stderr)
            continue
        try:
            suite = importlib.import_module(f"tools.bench.{name}")
            print(f"\n{suite.run(*inputs.get(name, []), work, options.quick)}", flush=True)
        except BenchError as error:  # the other suites are still worth their minutes
            print(f"error: {name}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
