"""LoRA adapters in PEFT's folder format: writing ours, and merging any adapter into its base model."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import OVERRIDING_FILES, TOKENIZER_FILES, read_tokenizer, save_tokenizer
from argonne.data.tokenizer.settings import inherit_settings
from argonne.errors import UserError
from argonne.files import atomic, read_json
from argonne.interop.bases import find_base
from argonne.interop.hf_config import hf_groups, hf_name, is_transposed
from argonne.interop.hf_weights import open_file, to_hf_weights
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.gpt import normed_rows
from argonne.model.tuning import ROWS, Lora, Tuning
from argonne.records import from_dict

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
OLDER_WEIGHTS = "adapter_model.bin"

_PREFIX = "base_model.model."
_Updates = dict[str, tuple[Tensor, Tensor, float]]  # A, B and the scale, by our parameter's name
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")
_ROWS = "trainable_tokens_delta"  # despite the name, these rows replace the base's
_FINGERPRINT = "argonne_base_v1"  # in the weights' metadata, since PEFT warns of settings that it doesn't know
_POSITIONS = (
    "argonne_positions_v1"  # likewise: the fields below as they were in training, which PEFT takes from the base
)
_POSITION_FIELDS = ("block_size", "rope_theta", "rope_scaling")
# Options that matter only in training, or whose effect shows in which tensors the file has.
_NO_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "bias", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_tie"),
    *("megatron_core", "qalora_group_size", "use_dora"),
    *("eva_config", "loftq_config", "corda_config", "astra_config"),  # `init_lora_weights` says which one applied
}
# Options of which we support only these values. Other initialisations rewrite the base's weights.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


@dataclass(frozen=True)
class AdapterSettings:
    """The fields of adapter_config.json that decide the merged weights, with PEFT's defaults."""

    base_model_name_or_path: str
    revision: str = ""
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: bool = False
    trainable_token_indices: dict[str, tuple[int, ...]] | tuple[int, ...] = ()

    @property
    def base(self) -> str:
        name = self.base_model_name_or_path
        return f"{name}@{self.revision}" if self.revision and not Path(name).exists() else name

    def scale(self, module: str, rank: int) -> float:
        if rank != (stated := _for_module(self.rank_pattern, module, self.r)) or rank < 1:
            raise UserError(f"{module} has rank {rank}, but {CONFIG} says {stated}.")
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        if not math.isfinite(alpha):
            raise UserError(f"{module} has alpha {alpha} in {CONFIG}, but needs a finite one.")
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / CONFIG).is_file()


def write_adapter(
    folder: Path,
    trained: Mapping[str, Tensor],
    config: ArgonneConfig,
    tuning: Tuning,
    tokenizer: Tokenizer | None,
    base: str,
    base_fingerprint: str | None = None,
) -> None:
    """Replace `folder` with the adapter. `base_fingerprint` is `base`'s before any tokens were added to it."""
    if (lora := tuning.lora) is None:
        raise UserError("this run trained no LoRA adapters, so it has no adapter to write.")
    if config.embedding_norm and not config.tie_embeddings:  # PEFT's base has it folded in. Twice is the same as once
        looked_up = {EMBEDDING, ROWS[EMBEDDING]}
        trained = {name: normed_rows(tensor) if name in looked_up else tensor for name, tensor in trained.items()}
    tensors = _low_rank_tensors(trained, config, lora)
    full = _full_tensors(trained, config, tuning.unfrozen or ())
    rows = {hf_name(config, key).removesuffix(".weight"): ours for key, ours in tuning.row_parameters(config).items()}
    tensors |= {f"{module}.token_adapter.{_ROWS}": trained[ours] for module, ours in rows.items()}
    name, revision = (base, None) if Path(base).exists() else base.partition("@")[::2]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "inference_mode": True,
        "bias": "none",
        "fan_in_fan_out": config.classic,
        **_lora_settings(config, lora),
        "modules_to_save": sorted({key.rpartition(".")[0] for key in full}) or None,
        **({"ensure_weight_tying": True} if config.tie_embeddings and "lm_head.weight" in full else {}),
        **({"trainable_token_indices": {key.split(".")[-1]: tuning.token_ids for key in rows}} if rows else {}),
    }
    metadata = {"format": "pt"} | ({_FINGERPRINT: base_fingerprint} if base_fingerprint else {})
    metadata[_POSITIONS] = json.dumps({name: asdict(config)[name] for name in _POSITION_FIELDS})
    stored = {_PREFIX + key: tensor.detach().cpu().contiguous() for key, tensor in (tensors | full).items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder) as temporary:
        temporary.mkdir()
        (temporary / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        save_file(stored, temporary / WEIGHTS, metadata)
        (temporary / WEIGHTS).chmod((temporary / CONFIG).stat().st_mode)  # safetensors makes it private
        if tokenizer:
            save_tokenizer(tokenizer, temporary)
        if folder.is_dir():  # keep the user's other files
            ours = {*os.listdir(temporary), *TOKENIZER_FILES, *OVERRIDING_FILES}
            for name in set(os.listdir(folder)) - ours:
                (shutil.copytree if (folder / name).is_dir() else shutil.copy2)(folder / name, temporary / name)


def _lora_settings(config: ArgonneConfig, lora: Lora) -> dict[str, Any]:
    modules = [hf_name(config, f"blocks.0.{target}").partition(".0.")[2] for target in lora.targets]
    short = modules if config.classic else [module.partition(".")[2] for module in modules]  # GPT-2 has two c_proj
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    joined = modules.count("attn.c_attn")
    patterns = {"rank_pattern": {"c_attn": joined * lora.rank}, "alpha_pattern": {"c_attn": joined * lora.alpha}}
    return {**settings, "target_modules": sorted(set(short)), **(patterns if joined > 1 else {})}


def _low_rank_tensors(trained: Mapping[str, Tensor], config: ArgonneConfig, lora: Lora) -> dict[str, Tensor]:
    """Our A and B matrices by PEFT's names. For GPT-2's fused c_attn, the As are stacked and B is block-diagonal."""
    tensors, shapes = {}, config.parameter_shapes()
    adapted = {f"blocks.{layer}.{target}.weight" for layer in range(config.n_layer) for target in lora.targets}
    for theirs, names in hf_groups(config).items():
        if adapted.isdisjoint(names):
            continue
        pairs = [
            [trained[f"{name.removesuffix('.weight')}.adapter.{part}"] for part in "ab"]
            if name in adapted
            else [torch.zeros(0, shapes[name][1]), torch.zeros(shapes[name][0], 0)]
            for name in names
        ]
        module = theirs.removesuffix(".weight")
        tensors[f"{module}.lora_A.weight"] = torch.cat([a.cpu() for a, _ in pairs])
        tensors[f"{module}.lora_B.weight"] = torch.block_diag(*(b.cpu() for _, b in pairs))
    return tensors


def _full_tensors(trained: Mapping[str, Tensor], config: ArgonneConfig, unfrozen: tuple[str, ...]) -> dict[str, Tensor]:
    """The weights that were trained in full, which PEFT calls `modules_to_save`."""
    weights = to_hf_weights(config, trained)
    tensors = {theirs: weights[theirs] for theirs, names in hf_groups(config).items() if names[0] in unfrozen}
    if config.tie_embeddings and EMBEDDING in unfrozen:
        tensors["lm_head.weight"] = trained[EMBEDDING].clone()  # PEFT looks for both
    return tensors


def open_adapter(folder: str | Path, open_base: Callable[[str], SavedModel]) -> SavedModel:
    """Merge the adapter into its base, in fp32. `open_base` opens the model that the adapter names."""
    folder = Path(folder)
    settings = _read_settings(folder)
    tensors, metadata = _read_tensors(folder)
    try:
        if _FINGERPRINT in metadata:
            found = find_base(settings.base, metadata[_FINGERPRINT], folder.absolute().parent, open_base)
        else:
            found = settings.base, open_base(settings.base)
    except UserError as error:
        fix = f"If the base has moved, correct base_model_name_or_path in {folder / CONFIG}."
        raise UserError(f"the base of the adapter in {folder} can't be opened: {error} {fix}") from error
    if found is None:
        raise UserError(
            f"{settings.base} has changed since the adapter in {folder} was trained on it. "
            f"Name the original in base_model_name_or_path in {folder / CONFIG}, or use the run's final/ folder."
        )
    _, base = found
    if _POSITIONS in metadata:
        base = replace(base, config=_with_positions(base.config, metadata[_POSITIONS], folder))
    own = read_tokenizer(folder)
    tokenizer = inherit_settings(own, base.tokenizer) if own and base.tokenizer else own or base.tokenizer
    # After a resize PEFT saves a wrapped embedding again, with the original beside it, and reads neither copy.
    used = {key.removeprefix(_PREFIX): value for key, value in tensors.items() if not _COPIES.search(key)}
    used = {key.replace(".token_adapter.", "."): value for key, value in used.items()}
    try:
        merged = _apply(base, used, settings)
    except UserError as error:
        raise UserError(f"the adapter in {folder} doesn't fit its base, {settings.base}: {error}") from error
    if tokenizer and tokenizer.vocab_size > merged.config.vocab_size:
        raise UserError(
            f"the tokenizer in {folder} has {tokenizer.vocab_size} tokens, but the adapter and its base have rows for "
            f"{merged.config.vocab_size}. Save the adapter again with its embedding and head in modules_to_save."
        )
    return replace(merged, tokenizer=tokenizer)


def _with_positions(config: ArgonneConfig, stored: str, folder: Path) -> ArgonneConfig:
    """The base's config with the context, the rotary base and the YaRN that the adapter was trained under."""
    try:
        positions = json.loads(stored)
        return from_dict(ArgonneConfig, asdict(config) | {name: positions[name] for name in _POSITION_FIELDS})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"the metadata of {folder / WEIGHTS} is damaged ({error}). Copy the adapter again.") from error


def _for_module(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise UserError(f"{pattern!r} in {CONFIG} is not a regular expression.") from error
    return default


def _read_settings(folder: Path) -> AdapterSettings:
    """Read adapter_config.json, and refuse any option that changes the result and that we don't implement."""
    path = folder / CONFIG
    values, fields = read_json(path), AdapterSettings.__dataclass_fields__
    if isinstance(init := values.get("init_lora_weights"), str):
        values["init_lora_weights"] = init.lower()
    for option in sorted(values.keys() - _NO_EFFECT - fields.keys(), key=lambda name: (name != "peft_type", name)):
        if values[option] not in _SUPPORTED.get(option, (None, False, {}, [])):
            raise UserError(
                f"{path} sets {option} to {values[option]!r}, which Argonne doesn't support. "
                "Merge the adapter with PEFT's merge_and_unload(), save the model, and give that folder."
            )
    if not values.get("base_model_name_or_path"):
        raise UserError(f"{path} doesn't say which model it adapts. Set base_model_name_or_path to a path or Hub id.")
    # PEFT writes null for an option that is off, but a null rank or alpha is a mistake.
    given = [name for name in fields if name in values and (values[name] is not None or name in ("r", "lora_alpha"))]
    try:
        settings = from_dict(AdapterSettings, {name: values[name] for name in given})
    except UserError as error:
        raise UserError(f"{path}: {error}.") from error
    if os.path.isdir(settings.base) and folder.samefile(settings.base):
        raise UserError(f"{path} names its own folder as its base. Correct base_model_name_or_path.")
    return settings


def _read_tensors(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The adapter's tensors, and their file's metadata."""
    path = next((folder / name for name in (WEIGHTS, OLDER_WEIGHTS) if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{folder} has {CONFIG} but no {WEIGHTS}. Copy the whole adapter.")
    tensors = {name: tensor.read() for name, tensor in open_file(path).items()}
    if not tensors or not all(tensor.ndim for tensor in tensors.values()):
        raise UserError(f"{path} doesn't hold an adapter's tensors. Save the adapter again.")
    return tensors, (safe_open(path, "pt").metadata() if path.name == WEIGHTS else None) or {}


def _apply(base: SavedModel, tensors: dict[str, Tensor], settings: AdapterSettings) -> SavedModel:
    """Merge `tensors` into `base`, popping each as it is used. One that is left over is an error."""
    config = replace(base.config, tie_embeddings=False)  # an adapter may untie the embedding and the head
    full: dict[str, Tensor] = {}  # weights that replace the base's
    updates: _Updates = {}
    magnitudes: dict[str, Tensor] = {}  # DoRA's norm for each output
    for theirs, names in hf_groups(config).items():
        module, _, kind = theirs.rpartition(".")
        for key in (f"{module}.base_layer.{kind}", theirs):
            if key in tensors:
                tensor = tensors.pop(key)
                tensor = tensor.T if is_transposed(config, names[0]) and tensor.ndim == 2 else tensor
                full |= zip(names, tensor.tensor_split(len(names)), strict=True)
        if kind == "weight" and (factors := _take_factors(tensors, module)):
            a, b = factors
            scale = settings.scale(module, len(a))
            updates |= {name: (a, rows, scale) for name, rows in zip(names, b.tensor_split(len(names)), strict=True)}
            if (norms := tensors.pop(f"{module}.lora_magnitude_vector", None)) is not None:
                if norms.shape != (a.shape[1] if names[0].startswith("embedding.") else len(b),):
                    raise UserError(f"{module} needs a DoRA magnitude for each of its outputs.")
                magnitudes |= zip(names, norms.tensor_split(len(names)), strict=True)
    _take_rows(base, tensors, full, settings)
    if tensors:
        raise UserError(f"{min(tensors)} belongs to no layer of the base.")
    if unsaved := [module for module in settings.modules_to_save if _lacks(config, full, module)]:
        raise UserError(f"modules_to_save lists {unsaved[0]}, but the adapter has no weights for it.")
    if base.config.tie_embeddings and _stays_tied(full, updates, settings):
        config = base.config
    if EMBEDDING in full:
        config = replace(config, vocab_size=len(full[EMBEDDING]))
    _check_shapes(config, base.config, full, updates)

    def read(name: str) -> Tensor:
        source = EMBEDDING if name == HEAD and base.config.tie_embeddings else name
        weight = (full[name] if name in full else base.weights[source]).float()
        if name not in updates:
            return weight.contiguous()
        a, b, scale = updates[name]
        weight = torch.addmm(weight, b.float(), a.float(), alpha=scale)
        if name not in magnitudes:
            return weight
        inputs = 0 if name.startswith("embedding.") else 1
        return weight * magnitudes[name].float().unsqueeze(inputs) / weight.norm(dim=inputs, keepdim=True)

    return SavedModel(config, LazyWeights({name: partial(read, name) for name in config.parameter_shapes()}), None)


def _take_factors(tensors: dict[str, Tensor], module: str) -> tuple[Tensor, Tensor] | None:
    """Pop a module's A [rank, in] and B [out, rank], if it has them."""
    for form in ("lora_{}.weight", "lora_embedding_{}"):
        a, b = (tensors.pop(f"{module}.{form.format(part)}", None) for part in "AB")
        if a is None and b is None:
            continue
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise UserError(f"{module} needs an A and a B matrix of one rank.")
        return (b.T, a.T) if "embedding" in form else (a, b)
    return None


def _take_rows(
    base: SavedModel, tensors: dict[str, Tensor], full: dict[str, Tensor], settings: AdapterSettings
) -> None:
    """Pop the rows of `trainable_token_indices`, and put each matrix that they change into `full`."""
    tied, indices = base.config.tie_embeddings, settings.trainable_token_indices
    for name, module in (EMBEDDING, hf_name(base.config, EMBEDDING).removesuffix(".weight")), (HEAD, "lm_head"):
        if (rows := tensors.pop(f"{module}.{_ROWS}", None)) is None:
            continue
        by_module = indices if isinstance(indices, dict) else {module: indices}
        ids = next((ids for key, ids in by_module.items() if module.endswith(key)), ())
        matrix = full[name] if name in full else base.weights[EMBEDDING if tied else name]
        if not ids or rows.shape != (len(ids), matrix.shape[-1]) or not all(0 <= id_ < len(matrix) for id_ in ids):
            raise UserError(f"trainable_token_indices doesn't match the {len(rows)} rows stored for {module}.")
        full[name] = matrix.float().index_copy(0, torch.tensor(ids), rows.float())
        if tied and f"lm_head.{_ROWS}" not in tensors:
            full[HEAD] = full[name]


def _lacks(config: ArgonneConfig, full: dict[str, Tensor], module: str) -> bool:
    """Whether the model has `module` and the adapter doesn't. PEFT too ignores one that the model lacks."""
    groups = hf_groups(config).items()
    return any(f".{theirs}".endswith(f".{module}.weight") and names[0] not in full for theirs, names in groups)


def _stays_tied(full: dict[str, Tensor], updates: _Updates, settings: AdapterSettings) -> bool:
    if EMBEDDING in updates or HEAD in updates:
        return False
    if EMBEDDING in full and HEAD in full:
        return torch.equal(full[EMBEDDING], full[HEAD])
    # PEFT ensures the tie only for a module of one of these names, so not for GPT-2's `wte`.
    known = any(module.rpartition(".")[2] in ("embed_tokens", "lm_head") for module in settings.modules_to_save)
    return HEAD not in full and (EMBEDDING not in full or (settings.ensure_weight_tying and known))


def _check_shapes(config: ArgonneConfig, base: ArgonneConfig, full: dict[str, Tensor], updates: _Updates) -> None:
    stored = replace(base, tie_embeddings=False).parameter_shapes()
    for name, shape in config.parameter_shapes().items():
        found = [tuple(full[name].shape) if name in full else stored[name]]
        if name in updates:
            found.append((len(updates[name][1]), updates[name][0].shape[1]))
        if wrong := [list(other) for other in found if other != shape]:
            raise UserError(f"{hf_name(config, name)} would have shape {wrong[0]}, where {list(shape)} is needed.")
