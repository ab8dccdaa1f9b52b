"""Running as one of the processes that torchrun or srun has started. There is no supervisor: they restart us."""

import contextlib
import faulthandler
import os
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from argonne.checkpoint.load import checksums, verifying_with
from argonne.checkpoint.logs import latest, read_log
from argonne.console import log, warn
from argonne.errors import ArgonneError, RunFailed, UserError
from argonne.job.resolve import Command, Outcome, resolve
from argonne.launch.launchers import Placement, Ranks, check_placements, torchrun_agent
from argonne.launch.monitor import Monitor, append_event
from argonne.launch.oom_kills import AliveFile, host_count, host_of_last_kill
from argonne.launch.supervisor import recover
from argonne.launch.worker import run_worker
from argonne.parallel.control import ControlGroup, destroy_groups, init_cluster
from argonne.parallel.devices import visible_gpus
from argonne.parallel.peer_watch import PeerWatch
from argonne.planner.hardware import GpuFacts, Hardware, cores, detect, examine_gpu, warn_of_unused_gpu
from argonne.training.heartbeat import Failure, Message, SupervisorPipe, Watchdog
from argonne.training.job import Job
from argonne.training.run_dir import locked

_EXIT_SECONDS = 5  # kept back from the time limit, for the launcher to end and the job script to requeue


def run_as_worker(
    command: Command, ranks: Ranks, stop_requested: Callable[[], bool], after_hook: contextlib.ExitStack
) -> Outcome:
    """The caller closes `after_hook` once `--on-exit` has run. The other ranks wait there for rank 0."""
    supervision = command.options.supervision
    rank, world_size, local_rank = ranks
    agent = torchrun_agent()
    if agent:
        command.launched = agent.create_time()
    patience = supervision.hang_timeout or Watchdog.USUAL
    control = init_cluster(rank, world_size, patience) if world_size > 1 else ControlGroup()
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    placement = Placement(host, visible_gpus(command.device), local_rank)

    with contextlib.ExitStack() as stack:
        job = _resolve_once(command, control.all_gather_object(placement), control, stack)
        if not isinstance(job, Job):
            after_hook.callback(_leave_together, control, None)
            if isinstance(job, Outcome):
                return job
            raise job if rank == 0 else type(job)("see rank 0's message")
        logs = job.folder / "logs"
        logs.mkdir(exist_ok=True)
        log_file = stack.enter_context(open(logs / f"rank{rank}.log", "a", buffering=1))
        monitor = stack.enter_context(Monitor(job, supervision)) if rank == 0 else None
        watchdog = Watchdog(job.hang_timeout)

        def deliver(message: Message) -> None:
            if message["kind"] == "beat":  # if the next one is late, dump the stack and exit, to be restarted
                watchdog.beat(message["patient"])
                faulthandler.dump_traceback_later(watchdog.timeout, exit=True, file=log_file)
            elif monitor:
                monitor.deliver(message)

        stack.callback(faulthandler.cancel_dump_traceback_later)
        pipe = SupervisorPipe(deliver, stop_requested)
        alive = AliveFile(job, rank)
        pipe.beat(patient=True)
        watch = PeerWatch(control, partial(_leave_after_a_loss, rank, alive))
        failure = run_worker(job, control, pipe, placement.gpu_index or 0, log_file)
        peer_was_killed = alive.close(crashed=failure is not None and failure.kind == "crash")
        if failure:
            if peer_was_killed:
                failure = Failure("fatal", rank, f"{_killed(host)}; a restart backs off")
            error = _error_after(job, failure)
            if rank > 0 or not supervision.on_exit:  # the other ranks are mid-step
                log(f"error: {error}")
                os._exit(error.exit_code)
            watch.close(failed=True)
            raise error
        watch.close(failed=False)
        outcome = control.broadcast_object(monitor.outcome if monitor else None)
        assert outcome is not None
        out_of_time = outcome.status != "finished" and not control.all_reduce_max([stop_requested()])[0]
        may_restart = local_rank == 0 and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
        after_hook.callback(_leave_together, control, agent if out_of_time and may_restart else None)
    return outcome


def _leave_after_a_loss(rank: int, alive: AliveFile) -> None:
    alive.close(crashed=True)
    log(f"error: worker {rank} is leaving, since another worker has failed or died. See that one's message.")
    os._exit(RunFailed.exit_code)


def _leave_together(control: ControlGroup, agent_to_end: psutil.Process | None) -> None:
    """Wait for rank 0's uploads and `--on-exit`. Once a rank has left, the launcher may kill the rest."""
    with contextlib.suppress(RuntimeError):  # all is saved, so a rank that has died meanwhile costs nothing
        control.barrier()
        if agent_to_end:  # it takes exit code 75 for a failure, and would restart us past the time limit
            log("The time limit is near, so torchrun gets a SIGTERM, which keeps it from restarting the workers.")
            agent_to_end.terminate()
        destroy_groups(control)


def _resolve_once(
    command: Command, placements: Sequence[Placement], control: ControlGroup, stack: contextlib.ExitStack
) -> Job | Outcome | ArgonneError:
    """Check the launch. Then rank 0 locks the folder and prepares the data, while the others wait."""
    machine = command.options.machine
    index = placements[control.rank].gpu_index
    product = (machine.pp or 0) * (machine.dp or 0) * (machine.cp or 1) * (machine.tp or 1)
    try:
        warnings = check_placements(placements, control.size in (machine.workers, product))
    except UserError as error:
        return error
    command.options = replace(command.options, machine=replace(machine, workers=control.size))
    gpus = control.all_gather_object(None if index is None else _examine_own_gpu(index))
    kills = dict(control.all_gather_object(host_count()))
    result: Job | Outcome | ArgonneError | None = None
    if control.rank == 0:
        for warning in warnings:
            warn(warning)
        try:
            stack.enter_context(locked(command.out))
            hardware = _hardware(placements, [gpu for gpu in gpus if gpu], command.device)
            with verifying_with(partial(_ask_for_checksums, control)):
                result = resolve(command, hardware)
            if isinstance(result, Job):
                deadline = result.deadline and result.deadline - _EXIT_SECONDS
                result = _after_any_kill(replace(result, deadline=deadline), kills)
        except ArgonneError as error:
            result = error
    return _answer_rank_0(control, result)


def _ask_for_checksums(control: ControlGroup, paths: list[Path]) -> list[int]:
    """Rank 0's side of verifying a checkpoint, whose files the ranks divide among them."""
    request = control.broadcast_object([path.absolute() for path in paths])
    shares = _checksum_own_share(control, request)
    crcs = [0] * len(paths)
    for rank, share in enumerate(shares):
        if isinstance(share, OSError):
            raise share
        crcs[rank :: control.size] = share
    return crcs


def _answer_rank_0(control: ControlGroup, result: Any) -> Any:
    """Check files for as long as rank 0 asks for that, and then return its `result`."""
    while True:
        message = control.broadcast_object(result)
        if not isinstance(message, list):
            return message
        _checksum_own_share(control, message)


def _checksum_own_share(control: ControlGroup, paths: list[Path]) -> list[list[int] | OSError]:
    own: list[int] | OSError
    try:
        own = checksums(paths[control.rank :: control.size])
    except OSError as error:
        own = error
    return control.all_gather_object(own)


def _examine_own_gpu(index: int) -> GpuFacts:
    torch.cuda.set_device(index)
    return examine_gpu(index)


def _hardware(placements: Sequence[Placement], gpus: Sequence[GpuFacts], device: str) -> Hardware:
    """Every rank's device, in the order of the ranks."""
    hosts = Counter(place.host for place in placements)
    if not gpus:
        if device == "auto":
            warn_of_unused_gpu()
        here = detect("cpu")
        return replace(here, cores=here.cores * len(hosts), memory=(here.memory[0] * len(hosts),))
    names, memory, bf16, fp8 = zip(*gpus, strict=True)
    return Hardware("cuda", names[0], memory, cores() * len(hosts), all(bf16), max(hosts.values()), fp8=all(fp8))


def _after_any_kill(job: Job, kills: Mapping[str, int]) -> Job:
    """Back off if the kernel's OOM killer ended the last start."""
    host = host_of_last_kill(job, kills)
    if host is None:
        return job
    step = latest(read_log(job.folder, "metrics")).get("step", 0) + 1
    job, _ = recover(job, Failure("memory", 0, _killed(host)))
    detail = f"{_killed(host)}; going on with {job.plan.describe_micro_batches()}"
    append_event(job.folder, step, "backoff", detail)
    warn(f"backoff at step {step}: {detail}")
    return job


def _killed(host: str) -> str:
    return f"the kernel killed a worker on {host} for memory"


def _error_after(job: Job, failure: Failure) -> ArgonneError:
    """What to report, since the restart is the launcher's to make."""
    try:
        _, cause = recover(job, failure)
        if failure.kind == "memory":
            append_event(job.folder, failure.step, "backoff", cause)
        return RunFailed(cause)
    except ArgonneError as error:
        return error
