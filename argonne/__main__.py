"""The `argonne` command, which hands over to `python -m argonne.NAME`."""

import importlib
import sys

from argonne import __version__
from argonne.cli import run
from argonne.errors import UserError

COMMANDS = {
    "check": "test this machine's devices under every layout",
    "prepare": "tokenize text into a store",
    "train": "pretrain a model on text",
    "finetune": "fine-tune a model on conversations",
    "generate": "continue a prompt, or chat",
    "evaluate": "score a model on text",
    "inspect": "show a step's text, its files and its worst sequences",
    "export": "write a Hugging Face folder",
    "report": "draw runs on one HTML page",
}


def dispatch(argv: list[str]) -> int:
    if argv[:1] == ["--version"]:
        print(f"argonne {__version__}")
    elif argv[:1] in ([], ["-h"], ["--help"]):
        print("usage: argonne COMMAND [--help] ...\n       argonne --version\n")
        print("\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()))
    elif argv[0] in COMMANDS:
        return importlib.import_module(f"argonne.{argv[0]}").main(argv[1:])
    else:
        raise UserError(f"{argv[0]!r} is not a command. They are: {', '.join(COMMANDS)}.")
    return 0


def main() -> None:
    run(lambda: dispatch(sys.argv[1:]))


if __name__ == "__main__":
    main()
