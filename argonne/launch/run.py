"""A whole `train` or `finetune` command: lock the folder, resolve the job, and run it to its end."""

import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from argonne.console import log, warn
from argonne.errors import UserError
from argonne.job.plugins import find_plugin, refuse_patched_classes
from argonne.job.resolve import Command, Outcome, resolve
from argonne.launch.launchers import Ranks, find_ranks
from argonne.launch.supervisor import supervise
from argonne.planner.hardware import detect, parse_hardware
from argonne.plugin import Functions, Plugin, refuse_inside_plugin
from argonne.settings.flags import Flags, from_mapping, group, with_config
from argonne.settings.options import FinetuneOptions, TrainOptions
from argonne.training.heartbeat import STOP_SIGNALS
from argonne.training.run_dir import is_in_use, locked


class StoppedEarly(KeyboardInterrupt):
    """A signal arrived before training began, so there is nothing to save."""


class Signals:
    """A signal ends the command while data is prepared, and later requests a stop. A second Ctrl-C always ends it."""

    def __init__(self, exits_after: bool) -> None:
        self.preparing = True
        self._received: set[int] = set()
        self._exits_after = exits_after
        self._previous: dict[int, Any] = {}

    def stop_requested(self) -> bool:
        return bool(self._received)

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (*STOP_SIGNALS, signal.SIGHUP):
                if number in STOP_SIGNALS or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        """Restore the handlers, unless the command is exiting: a repeated signal must not change its exit code."""
        ignore = self._exits_after and self._received
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if ignore else handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        is_first = not self._received
        self._received.add(number)
        if is_first and self.preparing:
            raise StoppedEarly


def run_from_keywords(**keywords: Any) -> Outcome:
    refuse_inside_plugin()
    refuse_patched_classes()
    given = {name: keywords.pop(name, None) for name in Functions._fields}
    functions = {name: function for name, function in given.items() if function is not None}
    plugin = Plugin.from_functions(functions) if functions else None
    return launch(from_mapping(TrainOptions, keywords), finetune=False, plugin=plugin)


def launch(flags: Flags, finetune: bool, began: float | None = None, plugin: Plugin | None = None) -> Outcome:
    """Run a training command. `began` is the process's start time on the command line, and None from `fit`."""
    options_class = FinetuneOptions if finetune else TrainOptions
    flags = with_config(options_class, flags)
    flags["out"] = os.path.expanduser(flags.get("out", "finetuned" if finetune else "pretrained"))
    plugin = find_plugin(flags, plugin)
    options = group(options_class, flags)
    command = Command(options, began or time.time(), plugin)
    if options.run.dry_run:
        named = options.run.hardware
        outcome = resolve(command, detect(command.device) if named is None else parse_hardware(named))
        assert isinstance(outcome, Outcome)
        return outcome
    if "hardware" in flags or options.run.json:
        raise UserError("--hardware and --json describe a plan. Add --dry-run.")

    ranks = find_ranks(options.machine.workers)
    ending: Outcome | BaseException | None = None
    with Signals(exits_after=began is not None) as signals, ExitStack() as after_hook:
        try:
            ending = _train(command, ranks, signals, after_hook)
            if ending.status == "stuck":
                raise UserError(
                    f"this is the second start at step {ending.step} whose time limit was too short for one step. "
                    "Give a longer --time-limit or job, or start sooner with --no-compile."
                )
        except StoppedEarly:
            log("Stopped before training began. Run the same command to go on.")
            ending = Outcome(command.out, "stopped", 0)
        except BaseException as error:
            ending = error
            raise
        finally:
            signals.preparing = False
            locked_out = isinstance(ending, UserError) and is_in_use(command.out)  # the hook might end the live run
            if options.supervision.on_exit and not locked_out and (ranks is None or ranks.rank == 0):
                _run_exit_hook(options.supervision.on_exit, command.out, ending)
    return replace(ending, plugin=plugin)


def _train(command: Command, ranks: Ranks | None, signals: Signals, after_hook: ExitStack) -> Outcome:
    if ranks:
        signals.preparing = False  # the workers must agree to stop
        from argonne.launch.cluster import run_as_worker  # it imports torch

        return run_as_worker(command, ranks, signals.stop_requested, after_hook)
    with locked(command.out):
        job = resolve(command, detect(command.device))
        if isinstance(job, Outcome):
            return job
        signals.preparing = False
        return supervise(job, command.options.supervision, signals.stop_requested)


def _run_exit_hook(hook: str, out: Path, ending: Outcome | BaseException | None) -> None:
    """Run `--on-exit`. It gets the outcome in its environment, never spliced into its text."""
    facts: dict[str, Any] = {"STATUS": "failed", "EXIT_CODE": 1, "STEP": "", "ERROR": "", "OUT": out.absolute()}
    if isinstance(ending, Outcome):
        facts.update(STATUS=ending.status, EXIT_CODE=ending.exit_code, STEP=ending.step)
    elif isinstance(ending, KeyboardInterrupt):
        facts.update(STATUS="interrupted", EXIT_CODE=130)
    elif isinstance(ending, Exception):
        facts.update(EXIT_CODE=getattr(ending, "exit_code", 1), ERROR=ending)
    environment = {f"ARGONNE_{name}": str(value).replace("\0", "")[:4000] for name, value in facts.items()}
    code = subprocess.run(hook, shell=True, env=os.environ | environment).returncode
    if code:
        warn(f"the --on-exit command failed with code {code}")
