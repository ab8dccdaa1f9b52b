"""Pretrain a model on text."""

import time

from argonne.cli import parse, run
from argonne.settings.flags import given
from argonne.settings.options import TrainOptions

OVERVIEW = """
usage: argonne train --data PATH... [FLAGS]

Pretrain a GPT on text. Only --data is needed, and the same command again resumes.

  argonne train --data data/*.arrow
  argonne train --data data/ --preset 125m --time-limit 3h50m
  argonne train --dry-run --preset 1b --hardware 8xA100-40GB

  --data PATH...     Arrow, Parquet, JSON, CSV or text, as files, folders or globs
  --out DIR          The run's folder. Default: pretrained
  --preset NAME      toy 10m 40m 125m 350m 1b 3b 7b moe-1b moe-7b argonne-1. Default: fit the text
  --tokens N         How long to train, such as 20B; or --steps, or --epochs
  --time-limit TIME  Save and stop within this long. Default: SLURM's end time
  --pp N, --dp N     Pipeline stages and replicas. Default: the planner's choice, over every GPU
  --branch-from RUN  Go on from a run or checkpoint, with another length, lr, mix or context
  --config FILE      The same flags, in YAML
  --dry-run          Print the plan, the memory and the time, and train nothing
"""


def main(argv: list[str] | None = None) -> int:
    began = time.time()
    flags = given(parse(TrainOptions, argv, "train", OVERVIEW))
    from argonne.launch.run import launch

    return launch(flags, finetune=False, began=began).exit_code


if __name__ == "__main__":
    run(main)
