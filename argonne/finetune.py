"""Fine-tune a model on conversations."""

import time

from argonne.cli import parse, run
from argonne.settings.flags import given
from argonne.settings.options import FinetuneOptions

OVERVIEW = """
usage: argonne finetune --model MODEL --data PATH... [FLAGS]

Fine-tune a model on conversations. The same command again resumes.

  argonne finetune --model pretrained --data chat.jsonl
  argonne finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data chat.jsonl --lora-rank 16

  --model MODEL      A checkpoint, a run's folder, a Hugging Face folder or a Hub id
  --data PATH...     Conversations, or questions and answers, in JSON, CSV, Parquet or Arrow
  --out DIR          The run's folder. Default: finetuned
  --lora-rank N      Train LoRA adapters and freeze the rest. Default: train everything
  --quantize nf4     Hold the frozen matrices in 4 bits (QLoRA)
  --epochs N         Default: 3
  --block-size N     The longest conversation, in tokens. Default: the model's context, up to 1024
  --dry-run          Print the plan and some labelled examples, and train nothing
"""


def main(argv: list[str] | None = None) -> int:
    began = time.time()
    flags = given(parse(FinetuneOptions, argv, "finetune", OVERVIEW))
    from argonne.launch.run import launch

    return launch(flags, finetune=True, began=began).exit_code


if __name__ == "__main__":
    run(main)
