"""Argonne from Python: a model that behaves as any `nn.Module`, `load` and `fit`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from argonne.batch import IGNORE
from argonne.checkpoint.load import open_model
from argonne.checkpoint.logs import read_log
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.inference.generate import generate
from argonne.inference.local import evaluating, local_forward
from argonne.inference.sampling import Sampling
from argonne.interop.exportable import as_stock
from argonne.interop.hf_export import write_folder
from argonne.interop.saved_model import SavedModel
from argonne.model.build import (
    Materializer,
    apply_design,
    build_model,
    init_added_tensors,
    on_meta_device,
    stored_tensors,
)
from argonne.model.config import ArgonneConfig
from argonne.model.edit import Edit, apply_edit, stock_name, training_only_names
from argonne.model.gpt import GPT, LayerInputs
from argonne.model.losses import AddedLoss, adding_losses, token_weights
from argonne.model.parts import parts_of
from argonne.model.trials import require_stored_logits
from argonne.model.tuning import Tuning
from argonne.parallel.devices import DTYPES, find_device, has_bf16
from argonne.planner.partition import max_stages, split_model
from argonne.plugin import Plugin, reported, with_args

Device = str | int | torch.device  # a number is the index of a GPU


class ArgonneModel(GPT):
    """A whole model in one process. `model(idx, targets)` returns the logits and the loss."""

    def __init__(self, config: ArgonneConfig, tokenizer: Tokenizer | None = None) -> None:
        """The initial weights follow torch's global seed. `save_pretrained` writes the tokenizer, if there is one."""
        device = torch.get_default_device()
        with torch.device("cpu"):
            seed = int(torch.randint(2**62, ()))
            self._build(SavedModel(config, {}, tokenizer, seed), device, torch.float32)

    def _build(self, saved: SavedModel, device: torch.device, dtype: torch.dtype, edit: Edit | None = None) -> None:
        seed = saved.seed
        with on_meta_device():
            super().__init__(saved.config)
            apply_design(self)
        init_added_tensors(self, seed)
        if edit:
            edit = with_args(edit, saved.plugin.args if saved.plugin else ())
            with reported("edit_model"):
                if saved.plugin and saved.plugin.logits:  # on another model, since a layer may cache what it computes
                    require_stored_logits(build_model(saved.config, Tuning(), seed, edit), saved.plugin)
                apply_edit(self, edit, seed)
        stored = stored_tensors(self)
        known = {*self.state_dict(), *stored, *(stock_name(self, name) for name in stored)}
        if unknown := saved.weights.keys() - known:
            raise UserError(f"the model has no parameter {min(unknown)}. Load it with the code that trained it.")
        Materializer(self, saved.weights, seed, device, dtype, dtype)(self)
        self.tokenizer = saved.tokenizer
        self.use_cache = getattr(self, "use_cache", edit is None)  # a user's layer may mix positions without it
        self._stage_devices: list[torch.device] = []

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        device: Device = "cpu",
        dtype: torch.dtype | str = torch.float32,
        revision: str | None = None,
        n_head: int | None = None,
        plugin: str | Path | Edit | None = None,
    ) -> "ArgonneModel":
        """Load a `.pth`, a run's folder, a Hugging Face folder, an adapter or a Hub id, in evaluation mode.

        `dtype="auto"` is bf16 on a GPU that has it. `n_head` is for the original Argonne, which did not store it.
        `plugin` is the file with the `edit_model` that the model was trained with, or that function.
        """
        place = _device(device)
        if dtype == "auto":
            dtype = "bf16" if place.type == "cuda" and has_bf16(place) else "fp32"
        kind = _dtype(dtype)
        edit, digest = edit_of(plugin)
        saved = open_model(source, revision=revision, n_head=n_head, edited=bool(edit), plugin_digest=digest)
        return cls._from_saved(saved, place, kind, edit)

    @classmethod
    def _from_saved(
        cls, saved: SavedModel, device: torch.device, dtype: torch.dtype, edit: Edit | None
    ) -> "ArgonneModel":
        model = cls.__new__(cls)  # `__init__` would draw weights only to have them replaced
        model._build(saved, device, dtype, edit)
        unexported, _ = training_only_names(model)
        for name, tensor in stored_tensors(model).items():
            needed = isinstance(tensor, nn.Parameter) and name not in unexported
            if needed and saved.weights.keys().isdisjoint([name, stock_name(model, name)]):
                raise UserError(f"there are no weights for {name}. Load the model with the code that trained it.")
        return model.eval()

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the logits, and the mean loss over `targets`. In training mode that includes every added loss."""
        if targets is None or not self.training:
            with nullcontext() if token_weights() is None else adding_losses(None):  # a teacher adds no losses
                return super().forward(idx, targets, positions)
        labelled = (targets != IGNORE).view(idx.shape).to(next(self.parameters()).device)
        added: list[AddedLoss] = []
        with adding_losses(labelled / labelled.sum(), added):
            logits, loss = super().forward(idx, targets, positions)
        assert loss is not None
        return logits, sum((other.loss.to(loss.device) for other in added), loss)

    def save_pretrained(self, folder: str | Path, *, dtype: torch.dtype | str | None = None) -> None:
        """Write a folder that stock transformers loads, in the weights' own dtype unless another is given."""
        saved = as_stock(self, self.tokenizer, ignored_hook=_move_inputs)
        write_folder(saved, Path(folder), dtype=None if dtype is None else _dtype(dtype))

    @property
    def devices(self) -> list[torch.device]:
        """Where the weights lie now, in the order that a token passes through them."""
        used = list(dict.fromkeys(parameter.device for parameter in self.parameters()))
        return list(self._stage_devices) if set(self._stage_devices) == set(used) else used

    def distribute_model(self, device_ids: Sequence[Device] | None = None) -> "ArgonneModel":
        """Spread the layers over the devices, or over every GPU. They take turns: this adds memory, not speed."""
        if device_ids is None:
            device_ids = range(torch.cuda.device_count())[: max_stages(self.config)] or ["cpu"]
        if isinstance(device_ids, Device) or not device_ids:
            raise UserError(f"distribute_model takes a list such as ['cuda:0', 'cuda:1'], but got {device_ids!r}.")
        devices = [_device(device) for device in device_ids]
        for (_, part), stage in zip(parts_of(self), stage_of_each_part(self.config, len(devices)), strict=True):
            if part is None:
                continue
            part.to(devices[stage])
            if len(set(devices)) > 1 and _move_inputs not in part._forward_pre_hooks.values():
                part.register_forward_pre_hook(_move_inputs)
        self._stage_devices = devices
        return self

    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int = 50,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        stop_ids: Collection[int] = (),
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The [batch, time] prompts, each followed by `max_new_tokens` new ids. Temperature 0 is greedy.

        A row that draws one of `stop_ids` repeats it from there on, and generation ends once every row has.
        """
        if not isinstance(idx, Tensor) or idx.dim() != 2 or idx.is_floating_point():
            raise UserError(
                "idx must be a [batch, time] tensor of ids, such as torch.tensor([tokenizer.encode(text)])."
            )
        rows = idx.tolist()
        stopped = [False] * len(rows)
        with evaluating(self):
            for step in self.stream(idx.tolist(), max_new_tokens, temperature, top_k, top_p, generator=generator):
                for row, id_, done in zip(rows, step, stopped, strict=True):
                    row.append(row[-1] if done else id_)
                stopped = [row[-1] in stop_ids for row in rows]
                if all(stopped):
                    break
        return torch.tensor(rows, device=idx.device)

    def stream(
        self,
        prompts: list[list[int]],
        max_new_tokens: int = 50,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        stop_ids: Collection[int] = (),
        generator: torch.Generator | None = None,
    ) -> Iterator[list[int | None]]:
        """Yield a new id for each prompt at a time, or None once it has drawn a stop id. Their lengths may differ."""
        size = self.config.vocab_size
        for id_ in chain.from_iterable(prompts):
            if not 0 <= id_ < size:
                raise UserError(f"id {id_} is outside the model's {size} ids. Use the model's own tokenizer.")
        weight = next(self.embedding.parameters())
        emulated = weight.is_cpu and weight.element_size() == 2 and not has_bf16(weight.device)
        with evaluating(self):
            yield from generate(
                local_forward(self, emulated=emulated),
                prompts,
                max_new_tokens=max_new_tokens,
                sampling=Sampling(temperature, top_k, top_p),
                block_size=self.config.block_size,
                vocab_size=self.tokenizer.vocab_size if self.tokenizer else size,
                stop_ids=stop_ids,
                generator=generator,
                device=weight.device,
                use_cache=self.use_cache,
            )


def edit_of(plugin: str | Path | Edit | None) -> tuple[Edit | None, str | None]:
    """The `edit_model` of a plugin's file, or of its imported module, or the function itself. Also the file's hash."""
    if isinstance(plugin, str | Path):
        loaded = Plugin.from_file(plugin)
        return loaded.unbound.edit_model, loaded.record().digest
    return getattr(plugin, "edit_model", plugin), None


def _move_inputs(module: nn.Module, arguments: tuple[Tensor | LayerInputs, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that moves a module's inputs to the device of its weights."""
    device = next(module.parameters()).device
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments)


def stage_of_each_part(config: ArgonneConfig, stages: int) -> list[int]:
    """The partitioner's split, except that a tied head joins the embedding: one tensor can lie on only one device."""
    placement = [stage for stage, parts in enumerate(split_model(config, stages)) for _ in parts]
    if config.tie_embeddings:
        if placement[-3] == placement[-2]:  # a last stage that held the head alone takes a sublayer instead
            placement[-2] = placement[-1]
        placement[-1] = 0
    return placement


def load(source: str | Path, **options: Any) -> tuple[ArgonneModel, Tokenizer]:
    """A model and its tokenizer. The options are `ArgonneModel.from_pretrained`'s."""
    model = ArgonneModel.from_pretrained(source, **options)
    if model.tokenizer is None:
        raise UserError(
            f"{source} has no tokenizer. Put its tokenizer.json beside the weights, "
            "or load the weights alone with ArgonneModel.from_pretrained."
        )
    return model, model.tokenizer


class Fitted(NamedTuple):
    """What `fit` returns. After a dry run the model and the tokenizer are None."""

    model: ArgonneModel | None
    tokenizer: Tokenizer | None
    metrics: list[dict[str, Any]]  # the entries of metrics.jsonl

    def __repr__(self) -> str:
        model = self.model and f"<{self.model.config.parameter_count:,} parameters>"
        return f"Fitted(model={model}, tokenizer={self.tokenizer}, metrics=<{len(self.metrics)} entries>)"


def fit(**flags: Any) -> Fitted:
    """Train, with `train`'s flags as keywords. An interrupt saves and returns, and the same call again resumes.

    `edit_model`, `make_optimizer` and `on_step` take a plugin's functions themselves.
    """
    from argonne.launch.run import run_from_keywords  # loading a model should not wait for the trainer

    outcome = run_from_keywords(**flags)
    if outcome.status == "planned":
        return Fitted(None, None, [])
    if outcome.status == "stopped" and not outcome.step:
        raise KeyboardInterrupt  # it came before the first step, so there is no model to return
    edit = outcome.plugin.unbound.edit_model if outcome.plugin else None
    return Fitted(*load(outcome.out, plugin=edit), read_log(outcome.out, "metrics"))


def _device(device: Device) -> torch.device:
    found = find_device(f"cuda:{device}" if isinstance(device, int) else str(device))
    return torch.empty(0, device=found).device  # with its index, as tensors have it


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UserError(f"dtype is {dtype!r}, but must be a floating-point torch dtype or one of: {', '.join(DTYPES)}.")
    return found
