"""The models and batches that are timed, and generated token ids to feed them."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tokenizers

from argonne.interop.hf_config import to_hf_config
from argonne.model.config import ArgonneConfig
from tools.bench.measure import BenchError

_MODEL_FLAGS = ("arch", "n_layer", "n_head", "n_embd", "block_size", "tie_embeddings")
_MODERN_FLAGS = (
    "n_kv_head",
    "mlp_width",
    "qk_norm",
    "n_experts",
    "experts_per_token",
    "window",
    "full_attention_every",
)


@dataclass(frozen=True)
class Workload:
    name: str
    config: ArgonneConfig
    batch_size: int

    @property
    def tokens(self) -> int:
        return self.batch_size * self.config.block_size

    @property
    def shape(self) -> dict[str, Any]:
        """What a peer builds its model from."""
        return asdict(self.config) | {"config.json": to_hf_config(self.config)}

    @property
    def flops(self) -> int:
        """Of one step's matmuls, with attention counted in full, as MFU usually is."""
        config = self.config
        block = sum(rows * columns for rows, columns in config.linear_shapes().values())
        attention = 2 * config.n_head * config.head_dim * config.block_size
        return 6 * self.tokens * (config.n_layer * (block + attention) + config.vocab_size * config.n_embd)

    def __str__(self) -> str:
        config = self.config
        return (
            f"{config.arch}, {config.n_layer} layers, {config.n_head} heads, width {config.n_embd}, "
            f"context {config.block_size:,}, vocabulary {config.vocab_size:,}, {config.parameter_count:,} parameters"
        ) + (f", {config.experts_per_token} of {config.n_experts} experts" if config.n_experts else "")

    def shrunk(self) -> "Workload":
        """The same kind of model, small enough for `--quick`."""
        config = self.config
        sizes = {"vocab_size": 512, "block_size": 32, "n_layer": 2, "n_head": 2, "n_embd": 32}
        small: dict[str, Any] = sizes | {"n_kv_head": 2 if config.n_kv_head == config.n_head else 1}
        small |= {name: getattr(config, name) for name in ("qk_norm", "n_experts", "experts_per_token")}
        if config.window:
            small |= {"window": 8, "full_attention_every": min(2, config.full_attention_every)}
        return replace(self, config=ArgonneConfig(arch=config.arch, tie_embeddings=config.tie_embeddings, **small))

    def check_parameters(self, who: str, count: int) -> None:
        if count != self.config.parameter_count:
            raise BenchError(f"{who} built {count:,} parameters for {self.name}, not {self.config.parameter_count:,}.")

    def options(self, work: Path, steps: int) -> dict[str, Any]:
        """The flags that make `train` run these steps, and as little else as it can."""
        config = self.config
        modern = {name: getattr(config, name) for name in _MODERN_FLAGS}
        return {
            **generated_ids(config.vocab_size, work),
            **{name: getattr(config, name) for name in _MODEL_FLAGS},
            **({} if config.classic else modern),
            "dropout": 0,
            "optimizer": "adamw",
            "lr": 3e-4,
            "batch_size": self.batch_size,
            "steps": steps,
            "log_every": 1,
            "eval_tokens": 2 * config.block_size,
            **dict.fromkeys(("eval_every", "sample_every", "checkpoint_every"), 0),
        }


def generated_ids(vocab_size: int, work: Path) -> dict[str, Path]:
    """A million random ids in long documents, and a tokenizer of exactly that many words."""
    data, tokenizer = work / f"ids-{vocab_size}.parquet", work / f"tokenizer-{vocab_size}.json"
    if not tokenizer.exists():
        documents = np.random.default_rng(0).integers(1, vocab_size, (64, 16384), dtype=np.int32)
        pyarrow.parquet.write_table(pa.table({"input_ids": list(documents)}), data)
        words = {"<|end_of_text|>": 0} | {f"w{index}": index for index in range(1, vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
        backend.add_special_tokens(["<|end_of_text|>"])
        backend.save(str(tokenizer))
    return {"data": data, "tokenizer": tokenizer}


def shape(arch: Any, layers: int, heads: int, width: int, context: int, vocab: int, **rest: Any) -> ArgonneConfig:
    return ArgonneConfig(vocab, context, layers, heads, width, dropout=0.0, arch=arch, **rest)


CLASSIC = Workload("Classic", shape("classic", 6, 6, 384, 512, 12000), batch_size=8)
MODERN = Workload("Modern", shape("modern", 6, 6, 384, 512, 12000), batch_size=8)
