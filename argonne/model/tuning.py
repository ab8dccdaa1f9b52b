"""Which parameters a fine-tune trains, and how the rest are held. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig

ROWS = {EMBEDDING: "embedding.tokens.adapter.rows", HEAD: "head.output.adapter.rows"}  # [len(token_ids), n_embd]
TIED = {HEAD: EMBEDDING, ROWS[HEAD]: ROWS[EMBEDDING]}  # in a tied model, each key is another name for its value


@dataclass(frozen=True)
class Lora:
    """Each target layer L gains `L.adapter.a` [rank, in] and `L.adapter.b` [out, rank], scaled by alpha / rank."""

    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]  # keys of `ArgonneConfig.linear_shapes()`, adapted in every block


@dataclass(frozen=True)
class Tuning:
    """The default trains everything."""

    lora: Lora | None = None
    quantize: Literal["nf4", "int8"] | None = None  # applies to the blocks' frozen matrices
    unfrozen: tuple[str, ...] | None = None  # global names of the base parameters that train; None is all of them
    token_ids: tuple[int, ...] = ()  # the tokens whose rows train, though the embedding or the head is frozen

    def trains(self, name: str) -> bool:
        return self.unfrozen is None or ".adapter." in name or name in self.unfrozen

    def row_parameters(self, config: ArgonneConfig) -> dict[str, str]:
        """The parameters that hold the rows of `token_ids`, by the name of the matrix that each belongs to."""
        rows = {name: ROWS[name] for name in ROWS if self.token_ids and not self.trains(name)}
        if config.tie_embeddings:
            rows.pop(HEAD, None)
        return rows
