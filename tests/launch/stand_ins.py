"""`train` as a cluster's task, with stand-ins for what a test can't have: long steps, GPUs and the kernel's OOM killer.

They go by files in the folder $STAND_INS. While `slow` exists, each step sleeps. `oom_kill` is one kill in the kernel's
count. With `gpus`, the task sees the GPUs that SLURM gave it, and still trains on the CPU.
"""

import os
import time
from pathlib import Path

SLOW_STEP_SECONDS = 3


def main():
    from argonne import cli, train
    from argonne.launch import cluster, oom_kills
    from argonne.training.train_module import TrainModule

    folder, train_step, resolve = Path(os.environ["STAND_INS"]), TrainModule.train_step, cluster.resolve

    def slow_step(*arguments):
        time.sleep(SLOW_STEP_SECONDS * (folder / "slow").exists())
        return train_step(*arguments)

    def resolve_and_note_the_deadline(*arguments):
        job = resolve(*arguments)
        with (folder / "deadlines").open("a") as file:
            print(getattr(job, "deadline", None), file=file)
        return job

    TrainModule.train_step, cluster.resolve = slow_step, resolve_and_note_the_deadline
    oom_kills.host_oom_kill_count = lambda: int((folder / "oom_kill").exists())
    if (folder / "gpus").exists():
        os.environ["NCCL_HOSTID"] = os.environ["SLURMD_NODENAME"]  # the nodes share a host name
        cluster.visible_gpus = lambda _: tuple(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        cluster._examine_own_gpu = lambda _: None
    cli.run(train.main)


if __name__ == "__main__":
    main()
