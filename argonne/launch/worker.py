"""A worker: the process that trains on one device. The supervisor runs this module once for each rank."""

import contextlib
import ctypes
import errno
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from socket import gethostname
from typing import TYPE_CHECKING, Any, TextIO

import psutil

from argonne.console import add_log_listener
from argonne.errors import ArgonneError, RunFailed, UserError
from argonne.files import cache_folder, describe_os_error, is_disk_full
from argonne.oom import locked_memory_message, oom_message
from argonne.planner.hardware import Hardware
from argonne.plugin import describe_error
from argonne.records import from_dict
from argonne.training.heartbeat import Failure, SupervisorPipe, open_pipe
from argonne.training.job import Job

if TYPE_CHECKING:  # torch is imported late, since the supervisor imports this module too
    from argonne.parallel.control import ControlGroup

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_LAST_SAVE_SECONDS = 300  # how long a failed worker waits for the save in progress


@dataclass(frozen=True)
class WorkerEnv:
    """Rank, world size and inherited descriptors."""

    rank: int
    world_size: int
    parent: int
    pipe: int
    port: int
    listener: int | None


def run_worker(
    job: Job, control: "ControlGroup", pipe: SupervisorPipe, device_index: int, log_file: TextIO
) -> Failure | None:
    """Train to the end of the run, or until it is stopped. Returns what went wrong, if anything did."""
    from argonne.parallel.devices import release_memory, set_device, use_deterministic_kernels
    from argonne.parallel.mesh import Mesh
    from argonne.training.checkpointer import Checkpointer
    from argonne.training.feed import Feed
    from argonne.training.metrics import MetricsLogger
    from argonne.training.trainer import Trainer

    print(f"memory after imports: {psutil.Process().memory_info().rss}", file=log_file)
    # A folder for each host, since hosts that share a file system race in Triton's cache.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder(job.cache_dir) / "compiled" / gethostname()))
    plan = job.plan
    logger = MetricsLogger(job, pipe, control.rank)
    checkpointer = None
    try:
        if plan.deterministic:
            use_deterministic_kernels()
        device = set_device(plan.device, device_index, plan.threads, plan.precision)
        with _making_groups(control.rank):
            mesh = Mesh(plan, control, device)
            feed = Feed(job.data, job.tokenizer, job.recipe, mesh)
            checkpointer = Checkpointer(job, control, pipe)
        trainer = Trainer(job, mesh, feed, checkpointer, logger, pipe)
        status = trainer.train()
        job = trainer.module.job
        step = trainer.module.step
        del trainer
        release_memory()
        if control.rank == 0:
            if status == "finished":
                checkpointer.export_final(job)
            pipe.send("ended", status=status, step=step)
    except Exception as error:
        failure = classify(error, control.rank, logger.step + 1)
        traceback.print_exc(file=log_file)
        if checkpointer:  # a save that is under way would spare the restart some steps
            with contextlib.suppress(Exception):
                checkpointer.saver.wait(_LAST_SAVE_SECONDS)
        return failure
    return None


@contextlib.contextmanager
def _making_groups(rank: int) -> Iterator[None]:
    """No tensor exists yet, so a smaller micro-batch can't mend a lack of memory."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        message = oom_message(error)
        if message is None:
            raise
        raise RunFailed(
            f"worker {rank} ran out of memory while it made its process groups, before it held any of the model "
            f"({message}). See what else uses that node's memory and GPUs, and check its ulimits and /dev/shm."
        ) from error


def classify(error: Exception, rank: int, step: int) -> Failure:
    def failure(kind: Any, message: str) -> Failure:
        return Failure(kind, rank, message, time.time(), step)

    locked = locked_memory_message(error)
    if locked:
        return failure(
            "fatal",
            f"worker {rank} can't lock memory for its network card ({locked}). Raise the limit with `ulimit -l "
            "unlimited` before the command, or in a container with `--ulimit memlock=-1`. srun passes on the limit "
            "of the shell that submitted the job, unless it has --propagate=NONE.",
        )
    if isinstance(error, ArgonneError):
        return failure("bad input" if isinstance(error, UserError) else "fatal", str(error))
    if isinstance(error, OSError) and error.filename and (is_disk_full(error) or error.errno in _READ_ONLY):
        return failure("fatal", describe_os_error(error))  # a restart would meet it again
    oom = oom_message(error)
    if oom:
        return failure("memory", oom)
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return failure("crash", describe_error(error))


def attach_to_supervisor() -> tuple[WorkerEnv, Any]:
    """A worker's first call: read its environment and its job, and make sure that it dies with the supervisor."""
    values, job = json.load(sys.stdin)
    env = WorkerEnv(**values)

    def follow_parent() -> None:
        while os.getppid() == env.parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if os.getppid() != env.parent:
            os._exit(1)
        with contextlib.suppress(OSError):  # if the kernel must kill for memory, the supervisor should survive
            Path("/proc/self/oom_score_adj").write_text("500")
    else:
        threading.Thread(target=follow_parent, daemon=True).start()
    return env, job


def assign_gpu(hardware: Hardware, env: WorkerEnv) -> int:
    """The index of this worker's GPU. In `check` and in tests, there may be more workers than GPUs."""
    if hardware.kind == "cuda" and env.world_size > hardware.per_node:
        # NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own. It then uses sockets.
        os.environ.update(NCCL_HOSTID=f"rank{env.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return hardware.first_gpu + env.rank % hardware.per_node


def serve(job_class: type, work: Callable[..., Failure | None]) -> None:
    """A worker process from start to end. `work` takes the arguments of `run_worker`."""
    env, fields = attach_to_supervisor()
    pipe = open_pipe(env.pipe)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    add_log_listener(lambda text: pipe.send("log", text=text))

    from argonne.parallel.control import destroy_groups, init_local

    job: Any = from_dict(job_class, fields)
    control = init_local(env.rank, env.world_size, env.port, env.listener)
    failure = work(job, control, pipe, assign_gpu(job.hardware, env), sys.stderr)
    if failure:
        pipe.send("failure", failure=vars(failure))
    else:
        destroy_groups(control)
    sys.stderr.flush()
    os._exit(1 if failure else 0)  # a normal exit would wait for threads and groups that a failure has left blocked


if __name__ == "__main__":
    serve(Job, run_worker)
