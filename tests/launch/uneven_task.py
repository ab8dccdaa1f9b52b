"""`train` as one of two tasks that differ, in the folder $UNEVEN.

Rank 1 loads slowly. Until a save is timed, both take the disk to need days. From step 3 on, the time limit is a minute
away. Each notes the files that it checks. With `hang`, rank 1 runs out of memory at step 2, while rank 0 waits where
no closed socket wakes it, as under NCCL.
"""

import os
import time
from pathlib import Path

from argonne import cli, train
from argonne.checkpoint import load
from argonne.training import checkpointer, evaluator, train_module, trainer

FOLDER, RANK = Path(os.environ["UNEVEN"]), int(os.environ["SLURM_PROCID"])
real_optimizer, real_checksum = train_module.Optimizer, load.checksum
real_warm_up, real_next_batch = evaluator.Evaluator.warm_up, trainer.Trainer._next_batch


def slow_optimizer(*arguments):
    if RANK == 1:
        time.sleep(2)
        (FOLDER / "loaded").touch()
    return real_optimizer(*arguments)


def warm_up(self):
    assert (FOLDER / "loaded").exists(), "the first send comes while a stage is still loading"
    real_warm_up(self)


def next_batch(self):
    if self.module.step == 1 and (FOLDER / "hang").exists():
        if RANK == 1:
            (FOLDER / "failed").touch()
            raise MemoryError
        time.sleep(3600)
    if self.module.step == 2:
        self.checkpointer.wait()
        self.checkpointer._deadline = time.time() + 60
    return real_next_batch(self)


def checksum(path):
    with (FOLDER / f"checked by {RANK}").open("a") as file:
        print(path.name, file=file)
    return real_checksum(path)


if __name__ == "__main__":
    train_module.Optimizer, load.checksum = slow_optimizer, checksum
    evaluator.Evaluator.warm_up, trainer.Trainer._next_batch = warm_up, next_batch
    checkpointer._SLOW_DISK = 1
    cli.run(train.main)
