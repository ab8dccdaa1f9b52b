"""A model's hyperparameters. Importing this does not import torch."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from argonne.errors import UserError

Arch = Literal["classic", "modern", "fast", "mistral", "smollm3", "olmo2", "olmo3", "gemma3"]

EMBEDDING = "embedding.tokens.weight"
HEAD = "head.output.weight"

VALUE_SCALE = 12.0  # times a row of a value table, in `fast`. So the table starts and learns as the embedding does
_MOST_TABLES = 3  # each costs as much memory, optimizer time and all-reduce as an embedding

CPU_BLOCK = 128  # the queries in one block of the CPU's blockwise attention

_DERIVED: Any = None  # the default of a field that follows from the others

Shapes = dict[str, tuple[int, ...]]


def _derive(instance: object, **values: object) -> None:
    """Fill in those fields of a frozen dataclass that were not given."""
    for name, value in values.items():
        if getattr(instance, name) is None:
            object.__setattr__(instance, name, value)


def all_but_every(interval: int | None, n_layer: int) -> tuple[int, ...]:
    """1 for each layer, but 0 for the last of every so many."""
    return tuple(int(not interval or (layer + 1) % interval > 0) for layer in range(n_layer))


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al., 2023), which stretches the slow rotary frequencies and lowers attention's temperature."""

    factor: float
    original_context: int
    attention_factor: float = _DERIVED  # multiplies the queries and the keys; the paper's is 1 + 0.1 ln(factor)
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def __post_init__(self) -> None:
        _derive(self, attention_factor=1 + 0.1 * math.log(max(1, self.factor)))


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation (Chen et al., 2023), which stretches every rotary frequency alike."""

    factor: float


class Rope(NamedTuple):
    """Rotary positions other than the model's main ones."""

    head_dim: int
    rope_theta: float
    rope_scaling: None = None


class Design(NamedTuple):
    """What the planner and the checks, which have no torch, must know of a family's file in this folder."""

    norms: tuple[str, ...] = ("norm",)  # of each sublayer
    qk_norm: Literal["each head", "all heads"] | None = None
    norm_offset: int = 0  # a norm's gain is this plus its weight
    own_fields: tuple[str, ...] = ()  # of the config, which stay None in other designs


DESIGNS = {
    "mistral": Design(),
    "smollm3": Design(own_fields=("rope_layers",)),
    "olmo2": Design(("output_norm",), "all heads"),
    "olmo3": Design(("output_norm",), "all heads", own_fields=("window_rope_theta",)),
    "gemma3": Design(("norm", "output_norm"), "each head", 1, ("window_rope_theta", "query_scalar")),
}


@dataclass(frozen=True)
class ArgonneConfig:
    """`classic` is GPT-2's design, `modern` is Llama's, and the others edit that. The defaults are the original's."""

    vocab_size: int = 12000
    block_size: int = 2048
    n_layer: int = 24
    n_head: int = 24
    n_embd: int = 1296
    dropout: float = _DERIVED  # 0.1 for classic, 0 for modern
    arch: Arch = "classic"
    n_kv_head: int = _DERIVED  # n_head
    head_dim: int = _DERIVED  # n_embd / n_head
    mlp_width: int = _DERIVED  # 4 n_embd for classic; for modern 8/3 n_embd, rounded up to a multiple of 64
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    zero_init: bool = False  # start each sublayer's output projection at zero
    gelu: Literal["exact", "tanh"] = "exact"  # classic only
    qk_norm: bool = _DERIVED  # modern only, as are the rest
    qkv_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | Yarn | LinearScaling | None = None
    small_head_init: bool = field(default=False, compare=False)  # scale the final norm's first weight by 1 / width
    n_experts: int = 0  # in each block, in place of its MLP. Each is `mlp_width` wide, by default 1/k of a dense MLP
    experts_per_token: int = _DERIVED  # k: 2, or 0 in a dense model
    norm_topk_prob: bool = _DERIVED  # scale a token's shares to a sum of 1, unless it has only one expert
    window: int = 0  # the tokens that attention sees, counting the query's own; 0 is the whole context
    full_attention_every: int = 0  # every so many layers, the last has no window; 0 is never
    embedding_norm: bool = False  # scale each token's row to an RMS of 1
    rope_layers: tuple[int, ...] | None = None  # 1 for each layer with rotary positions, by default three in four
    window_rope_theta: float | None = None  # the base in layers with a window, by default rope_theta
    query_scalar: int | None = None  # attention's scores are divided by its root, by default head_dim's

    def __post_init__(self) -> None:
        self._check_sizes("vocab_size", "block_size", "n_layer", "n_head", "n_embd")
        if self.head_dim is None and self.n_embd % self.n_head:
            multiple = self.n_head * (1 if self.classic else 2)  # rotary positions need an even head size
            below = self.n_embd // multiple * multiple
            widths = " or ".join(str(width) for width in (below, below + multiple) if width)
            raise UserError(f"n_head {self.n_head} does not divide n_embd {self.n_embd}. Try n_embd {widths}.")
        _derive(self, experts_per_token=2 if self.n_experts else 0)
        if self.n_experts:
            self._check_experts()
        elif self.experts_per_token:
            raise UserError(f"experts_per_token is {self.experts_per_token}, but there are no experts. Set n_experts.")
        _derive(self, n_kv_head=self.n_head, head_dim=self.n_embd // self.n_head)
        _derive(self, norm_topk_prob=self.experts_per_token > 1)
        if self.classic:
            _derive(self, dropout=0.1, mlp_width=4 * self.n_embd)
        else:
            active = self.experts_per_token or 1
            _derive(self, dropout=0.0, mlp_width=64 * math.ceil(self.n_embd / (24 * active)))
        self._check_sizes("n_kv_head", "head_dim", "mlp_width")
        self._settle_design()
        self._check_parts()
        self._check_window()

    def _check_sizes(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise UserError(f"{name} is {value!r}, but must be a whole number of at least 1.")

    def _check_experts(self) -> None:
        self._check_sizes("n_experts", "experts_per_token")
        if self.experts_per_token > self.n_experts:
            raise UserError(f"experts_per_token is {self.experts_per_token}, but n_experts is only {self.n_experts}.")
        if self.classic:
            raise UserError("a classic model has no experts. Drop n_experts, or use arch 'modern'.")
        for name in ("n_embd", "mlp_width"):  # grouped_mm wants each row to start at a multiple of 16 bytes
            width = getattr(self, name)
            if isinstance(width, int) and width % 8:
                raise UserError(f"{name} is {width}, but with experts it must be a multiple of 8.")

    def _settle_design(self) -> None:
        """Fill in the design's own fields, and refuse those that it has no use for."""
        if self.arch not in get_args(Arch):
            raise UserError(f"arch is {self.arch!r}, but must be one of: {', '.join(get_args(Arch))}.")
        rope_layers = all_but_every(4, self.n_layer)
        others = {"rope_layers": rope_layers, "window_rope_theta": self.rope_theta, "query_scalar": self.head_dim}
        qk_norm = self.design.qk_norm is not None
        _derive(self, qk_norm=qk_norm, **{name: others.pop(name) for name in self.design.own_fields})
        fixed = dict.fromkeys(others)
        if self.arch in DESIGNS:
            fixed |= {"qk_norm": qk_norm, "qkv_bias": False, "n_experts": 0, "embedding_norm": False}
        for name, value in fixed.items():
            if getattr(self, name) != value:
                raise UserError(f"arch {self.arch!r} can't have {name} {getattr(self, name)}. Drop one of them.")
        if self.rope_layers is not None and len(self.rope_layers) < self.n_layer:
            raise UserError(f"rope_layers (no_rope_layers) must have an entry for each of the {self.n_layer} layers.")

    def _check_parts(self) -> None:
        if self.arch == "fast" and self.qkv_bias:
            raise UserError("a fast model has no qkv_bias. Drop it, or use arch 'modern'.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout is {self.dropout}, but must be at least 0 and below 1.")
        if self.n_head % self.n_kv_head:
            raise UserError(f"n_kv_head {self.n_kv_head} does not divide n_head {self.n_head}. Pick one that does.")
        if self.classic and (self.n_kv_head != self.n_head or self.head_dim * self.n_head != self.n_embd):
            raise UserError("a classic model has no n_kv_head or head_dim of its own. Drop it, or use arch 'modern'.")
        if self.classic and (self.qk_norm or self.rope_scaling):
            raise UserError("a classic model has no QK-norm or rotary positions. Drop them, or use arch 'modern'.")
        if not self.classic and self.head_dim % 2:
            raise UserError(f"rotary positions need an even head size, not {self.head_dim}. Change n_embd or n_head.")

    def _check_window(self) -> None:
        self._check_sizes(*(name for name in ("window", "full_attention_every") if getattr(self, name)))
        if self.full_attention_every and not self.window:
            raise UserError(f"full_attention_every is {self.full_attention_every}, but there is no window. Set window.")
        if self.window and self.classic:
            raise UserError("a classic model has no sliding window. Drop it, or use arch 'modern'.")

    def window_of(self, layer: int) -> int | None:
        """A layer's sliding window, or None if it attends to the whole context."""
        if self.full_attention_every and (layer + 1) % self.full_attention_every == 0:
            return None
        return self.window or None

    @property
    def classic(self) -> bool:
        return self.arch == "classic"

    @property
    def design(self) -> Design:
        return DESIGNS.get(self.arch, Design())

    @property
    def extra_ropes(self) -> tuple[Rope, ...]:
        return (Rope(self.head_dim, self.window_rope_theta),) if self.window_rope_theta else ()

    @property
    def table_layers(self) -> range:
        """The layers with a value table, in `fast`: the last, and others evenly spaced before it."""
        if self.arch != "fast":
            return range(0)
        stride = max(2, math.ceil(self.n_layer / _MOST_TABLES))
        return range(self.n_layer - 1, -1, -stride)

    @property
    def value_tables(self) -> tuple[str, ...]:
        return tuple(f"blocks.{layer}.attention.value_table.weight" for layer in self.table_layers)

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        """The parameters that have a row for each token."""
        return EMBEDDING, HEAD, *self.value_tables

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The [out, in] shape of each matrix in a block, by its name there. Each expert has the MLP's three."""
        queries = self.n_head * self.head_dim
        keys = self.n_kv_head * self.head_dim
        shapes = {
            "attention.query": (queries, self.n_embd),
            "attention.key": (keys, self.n_embd),
            "attention.value": (keys, self.n_embd),
            "attention.output": (self.n_embd, queries),
            "mlp.gate": (self.mlp_width, self.n_embd),
            "mlp.up": (self.mlp_width, self.n_embd),
            "mlp.down": (self.n_embd, self.mlp_width),
        }
        if self.classic:
            del shapes["mlp.gate"]
        return shapes

    def parameter_shapes(self) -> Shapes:
        """Every parameter under its global name. A tied head has no weight of its own."""
        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.n_embd)}
        if self.classic:
            shapes["embedding.positions.weight"] = (self.block_size, self.n_embd)
        if self.arch == "fast":
            shapes["embedding.smear.weight"] = (self.n_embd,)
        block = self._block_shapes()
        for layer in range(self.n_layer):
            shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        shapes |= dict.fromkeys(self.value_tables, (self.vocab_size, self.n_kv_head * self.head_dim))
        shapes |= self._norm_shapes("head.norm")
        if not self.tie_embeddings:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes

    def _block_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for norm in self.design.norms:
            shapes |= self._norm_shapes(f"attention.{norm}") | self._norm_shapes(f"mlp.{norm}")
        if self.n_experts:
            shapes["mlp.router.weight"] = (self.n_experts, self.n_embd)
        for name, shape in self.linear_shapes().items():
            if self.n_experts and name.startswith("mlp."):
                shapes[name.replace("mlp.", "mlp.experts.") + ".weight"] = (self.n_experts, *shape)
            else:
                shapes[name + ".weight"] = shape
            if self.classic or (self.qkv_bias and name.endswith(("query", "key", "value"))):
                shapes[name + ".bias"] = shape[:1]
        if self.qk_norm:
            for name, heads in ("query", self.n_head), ("key", self.n_kv_head):
                normed_heads = heads if self.design.qk_norm == "all heads" else 1
                shapes[f"attention.{name}_norm.weight"] = (normed_heads * self.head_dim,)
        if self.arch == "fast":
            shapes["attention.key_smear.weight"] = (self.head_dim,)
        return shapes

    def _norm_shapes(self, name: str) -> Shapes:
        names = [name + ".weight"]
        if self.classic:
            names.append(name + ".bias")
        return dict.fromkeys(names, (self.n_embd,))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.parameter_shapes().values())

    @property
    def embedding_parameters(self) -> int:
        """Those of the tables of tokens and positions, with the head's."""
        names = (*self.vocabulary_matrices, "embedding.positions.weight")
        return sum(math.prod(shape) for name, shape in self.parameter_shapes().items() if name in names)

    @property
    def lookup_parameters(self) -> int:
        """Those that take part in no matmul: the value tables', and an untied embedding's."""
        width = len(self.table_layers) * self.n_kv_head * self.head_dim
        if not self.tie_embeddings:
            width += self.n_embd
        return self.vocab_size * width

    @property
    def idle_parameters(self) -> int:
        """Those of the experts that a token doesn't go to."""
        return self.n_layer * (self.n_experts - self.experts_per_token) * 3 * self.n_embd * self.mlp_width


def chunk_rows(vocab: int, on_gpu: bool) -> int:
    """The rows of logits that the loss makes at a time: enough for efficient matmuls, and on a CPU cache-sized."""
    if on_gpu:
        return max(2**28 // vocab, 2048)
    return max(2**22 // vocab, 512)


def cpu_blocks(time: int, window: int) -> list[tuple[int, int, int]]:
    """The blocks of blockwise attention: each one's first key, its first query, and the end of both."""
    return [(max(0, start - window), start, min(start + CPU_BLOCK, time)) for start in range(0, time, CPU_BLOCK)]


def uses_blockwise_attention(time: int, bf16: bool) -> bool:
    """Whether a CPU trains with blockwise attention. Short sequences gain little in fp32, and long ones cost memory."""
    return time <= 1024 and (bf16 or time >= 256)
