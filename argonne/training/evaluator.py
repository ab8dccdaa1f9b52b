"""Validation, tasks and samples, on the model as it is being trained. Every rank makes each call."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice

import numpy as np
import torch

from argonne.batch import Batch
from argonne.checkpoint.logs import LogEntry
from argonne.console import format_count, throttled
from argonne.data.chat.template import encode_chat_prompt
from argonne.data.corpus import Corpus
from argonne.data.scored_text import text_hash
from argonne.inference.generate import generate
from argonne.inference.sampling import Sampling
from argonne.inference.scores import Score
from argonne.inference.tasks import EncodedTask
from argonne.model.build import seed_for
from argonne.training.train_module import TrainModule

_SAMPLE_TOKENS = 64


class Evaluator:
    def __init__(self, module: TrainModule) -> None:
        job = module.job
        self._module = module
        self._tasks = [EncodedTask(task, job.tokenizer, job.config.block_size) for task in job.tasks]
        self._text: str | None = None  # the hash of the validation text, which only rank 0 logs

    def evaluate(self, after_batch: Callable[[], None]) -> LogEntry:
        module = self._module
        job = module.job
        size = 8 * job.plan.workers * job.plan.micro_batch_size  # enough to keep a pipeline full
        log_progress = throttled()

        def batch_done(doing: str) -> None:
            if module.rank == 0:
                log_progress(f"step {module.step}: evaluating, {doing}")
            after_batch()

        scores: dict[str, Score] = defaultdict(Score)  # by source
        labels = defaultdict(list)
        for source, batch in self._validation_batches(size):
            scores[source] += self._score(batch)
            if module.rank == 0 and not self._text:
                labels[source].append(batch.labels)
            batch_done(f"{format_count(sum(score.tokens for score in scores.values()))} tokens so far")
        if labels:
            self._text = text_hash(map(np.concatenate, labels.values()), job.tokenizer)
        total = sum(scores.values(), Score())
        metrics: LogEntry = {**total.metrics(), "val_bytes": total.bytes, "val_text": self._text}
        if not module.causal:
            metrics["causal"] = False

        sources: dict[str, LogEntry] = {}
        if len(job.data.sources) > 1:
            sources = {name: asdict(used) for name, used in job.data.consumed(module.progress.cursor or {}).items()}
        for name, score in scores.items():
            if name in sources or len(scores) > 1:
                sources.setdefault(name, {}).update(score.metrics())
        if sources:
            metrics["sources"] = sources

        for task in self._tasks:
            outputs = []
            for batch in task.batches(size * job.recipe.block_size):
                outputs.append(module.retry_on_oom(self._token_logprobs, batch))
                batch_done(f"now on {task.name}")
            metrics.setdefault("tasks", {})[task.name] = task.metrics(outputs)
            if isinstance(job.data, Corpus):
                metrics["tasks"][task.name]["overlap"] = job.data.task_overlap.get(task.name)
        return metrics

    def sample(self, tokens: int = _SAMPLE_TOKENS) -> str:
        """Continue the sample prompt."""
        job = self._module.job
        prompt = job.intervals.sample_prompt
        if job.data.kind == "conversations":
            ids = encode_chat_prompt(job.tokenizer, [{"role": "user", "content": prompt}])
        else:
            ids = job.tokenizer.encode_prompt(prompt)
        return job.tokenizer.decode(self._module.retry_on_oom(self._generate, ids, tokens))

    def warm_up(self) -> None:
        """Run evaluation and sampling once, to hit any OOM at start-up."""
        job = self._module.job
        for _, batch in islice(self._validation_batches(job.plan.micro_batch_size), 1):
            self._score(batch)
        for task in self._tasks:  # its longest sequence may be longer than training's
            for batch in islice(task.batches(1), 1):
                self._module.retry_on_oom(self._token_logprobs, batch)
        if job.intervals.sample_every:
            self.sample(tokens=1)

    def _validation_batches(self, size: int) -> Iterator[tuple[str, Batch]]:
        """Every rank reads a token store for itself. A stream is tokenized by rank 0 alone."""
        job = self._module.job
        batches = job.data.validation(job.tokenizer, job.recipe.block_size, size)
        if job.data.streaming:
            return self._module.control.broadcast_items(batches)
        return batches

    def _score(self, batch: Batch) -> Score:
        module = self._module
        loss = module.retry_on_oom(module.engine.summed_loss, batch)
        return Score.of(loss, batch, module.job.tokenizer)

    def _token_logprobs(self, batch: Batch) -> np.ndarray:
        """A task's sequences are short, so a micro-batch takes as many as make up the tokens of training's."""
        job = self._module.job
        tokens = job.plan.micro_batch_size * job.recipe.block_size
        return self._module.engine.token_logprobs(batch, max(tokens // batch.inputs.shape[1], 1))

    def _generate(self, prompt: list[int], tokens: int) -> list[int]:
        """It has a generator of its own, so training's RNG is untouched."""
        module = self._module
        job = module.job
        tokenizer = job.tokenizer
        device = module.mesh.device
        half_context = job.config.block_size // 2 or 1
        steps = generate(
            module.engine.next_logits,
            [prompt[-half_context:]],
            max_new_tokens=min(_SAMPLE_TOKENS, half_context),
            sampling=Sampling(temperature=0.7),
            block_size=job.config.block_size,
            vocab_size=tokenizer.vocab_size,
            stop_ids={tokenizer.end_id, *tokenizer.stop_ids},
            generator=torch.Generator(device).manual_seed(seed_for(job.recipe.seed, module.step)),
            device=device,
            use_cache=job.edit is None,
        )
        return [id_ for (id_,) in islice(steps, tokens) if id_ is not None]
