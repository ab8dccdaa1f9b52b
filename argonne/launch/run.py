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
from argonne.errors import ArgonneError, UserError
from argonne.job.migrations import is_a_run_s_settings
from argonne.job.plugins import refuse_patched_classes, with_given_args
from argonne.job.resolve import Command, Outcome, resolve
from argonne.launch.launchers import Ranks, find_ranks
from argonne.launch.monitor import Monitor
from argonne.launch.supervisor import supervise
from argonne.planner.hardware import detect, parse_hardware
from argonne.plugin import Functions, Plugin, refuse_inside_plugin
from argonne.settings.flags import Flags, from_mapping, group, with_config
from argonne.settings.options import FinetuneOptions, TrainOptions
from argonne.training.heartbeat import STOP_SIGNALS
from argonne.training.run_dir import locked


class StoppedEarly(KeyboardInterrupt):
    """A signal arrived before training began, so there is nothing to save."""


class Signals:
    """A signal ends the command while data is prepared, and later requests a stop. A second Ctrl-C always ends it."""

    def __init__(self, exits_after: bool) -> None:
        self.preparing, self.stop_requested, self._interrupted, self._exits_after = True, False, False, exits_after

    def __enter__(self) -> "Signals":
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
        numbers = [*STOP_SIGNALS, *hang_up] if threading.current_thread() is threading.main_thread() else []
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        """Restore the handlers, unless the command is exiting: a repeated signal must not change its exit code."""
        ignore = self._exits_after and self.stop_requested
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if ignore else handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        first, insists = not self.stop_requested, number == signal.SIGINT and self._interrupted
        self.stop_requested, self._interrupted = True, self._interrupted or number == signal.SIGINT
        if insists:
            raise KeyboardInterrupt
        if first and self.preparing:
            raise StoppedEarly


def run_from_keywords(**keywords: Any) -> Outcome:
    refuse_inside_plugin()
    refuse_patched_classes()
    functions = {name: function for name in Functions._fields if (function := keywords.pop(name, None)) is not None}
    plugin = Plugin.from_functions(functions) if functions else None
    return launch(from_mapping(TrainOptions, keywords), finetune=False, plugin=plugin)


def launch(flags: Flags, finetune: bool, began: float | None = None, plugin: Plugin | None = None) -> Outcome:
    """Run a training command. `began` is the process's start time on the command line, and None from `fit`."""
    options_class = FinetuneOptions if finetune else TrainOptions
    asked, flags = flags, with_config(options_class, flags)
    if (plugin or "plugin" in flags) and is_a_run_s_settings(flags) and "cuda_graphs" not in asked:
        flags.pop("cuda_graphs", None)  # there it is the planner's choice, and not the user's
    flags["out"] = os.path.expanduser(flags.get("out", "finetuned" if finetune else "pretrained"))
    if "plugin" in flags:
        if plugin:
            raise UserError(f"there are two plugins, {flags['plugin']} and {plugin.name}. Give one of them.")
        plugin = Plugin.from_file(flags["plugin"])
    if plugin:
        plugin.record()  # runs its code, so that a fault shows before the data is read
        flags["plugin"] = plugin.name
        plugin = with_given_args(plugin, flags.get("plugin_args", ()))
    elif flags.get("plugin_args"):
        raise UserError("--plugin-args has no plugin to go to. Add --plugin FILE.")
    command = Command(group(options_class, flags), began or time.time(), plugin)
    run, device = command.options.run, command.options.machine.device or "auto"
    if run.dry_run:
        outcome = resolve(command, parse_hardware(run.hardware) if run.hardware is not None else detect(device))
        assert isinstance(outcome, Outcome)
        return outcome
    if run.hardware is not None or run.json:
        raise UserError("--hardware and --json describe a plan. Add --dry-run.")

    ranks = find_ranks(command.options.machine.workers)
    ending: Outcome | BaseException | None = None
    hook = command.options.supervision.on_exit if ranks is None or ranks.rank == 0 else None
    with Signals(exits_after=began is not None) as signals, ExitStack() as after_hook:
        try:
            ending = _train(command, device, ranks, signals, after_hook)
        except StoppedEarly:
            log("Stopped before training began. Run the same command to go on.")
            ending = Outcome(command.out, "stopped", 0)
        except BaseException as error:
            ending = error
            raise
        finally:
            signals.preparing = False
            if hook:
                _run_exit_hook(hook, command.out, ending)
    return replace(ending, plugin=plugin)


def _train(command: Command, device: str, ranks: Ranks | None, signals: Signals, after_hook: ExitStack) -> Outcome:
    if ranks:
        signals.preparing = False  # the workers must agree to stop
        from argonne.launch.cluster import run_as_worker  # it imports torch

        return run_as_worker(command, ranks, lambda: signals.stop_requested, after_hook)
    with locked(command.out):
        job = resolve(command, detect(device))
        if isinstance(job, Outcome):
            return job
        signals.preparing = False
        max_restarts = command.options.supervision.max_restarts
        with Monitor(job, command.options.supervision) as monitor:
            return supervise(job, monitor, 3 if max_restarts is None else max_restarts, lambda: signals.stop_requested)


def _run_exit_hook(hook: str, out: Path, ending: Outcome | BaseException | None) -> None:
    """Run `--on-exit`. It gets the outcome in its environment, never spliced into its text."""
    facts: dict[str, Any] = {"STATUS": "failed", "EXIT_CODE": 1, "STEP": "", "ERROR": "", "OUT": out.absolute()}
    if isinstance(ending, Outcome):
        facts |= {"STATUS": ending.status, "EXIT_CODE": ending.exit_code, "STEP": ending.step}
    elif isinstance(ending, KeyboardInterrupt):
        facts |= {"STATUS": "interrupted", "EXIT_CODE": 130}
    elif isinstance(ending, Exception):
        facts |= {"EXIT_CODE": ending.exit_code if isinstance(ending, ArgonneError) else 1, "ERROR": ending}
    environment = {f"ARGONNE_{name}": str(value).replace("\0", "")[:4000] for name, value in facts.items()}
    if code := subprocess.run(hook, shell=True, env=os.environ | environment).returncode:
        warn(f"the --on-exit command failed with code {code}")
