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
from argonne.data.tokenizer.files import OVERRIDING_FILES, TOKENIZER_FILES, save_tokenizer
from argonne.data.tokenizer.settings import inherit_settings
from argonne.errors import UserError
from argonne.files import atomic, read_json, write_json
from argonne.interop.bases import find_base
from argonne.interop.families import TEXT_MODEL, VISION, hf_groups, hf_name, is_transposed, text_tensors
from argonne.interop.hf_import import tokenizer_for
from argonne.interop.hf_weights import open_file, to_hf_weights
from argonne.interop.saved_model import Change, LazyWeights, SavedModel, add_low_rank, merged_weights, replace_rows
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.gpt import normed_rows
from argonne.model.tuning import ROWS, Lora, Tuning
from argonne.records import from_dict

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
OLDER_WEIGHTS = "adapter_model.bin"

_PREFIX = "base_model.model."
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")
_WRAPPERS = re.compile(r"^base_model\.model\.|base_layer\.|token_adapter\.")
_ROWS = "trainable_tokens_delta"  # despite the name, these rows replace the base's
_FINGERPRINT = "argonne_base_v1"  # in the weights' metadata, since PEFT warns of settings that it doesn't know
_POSITIONS = "argonne_positions_v1"  # likewise: the fields below as trained, which PEFT takes from the base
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
        stated = _for_module(self.rank_pattern, module, self.r)
        if rank != stated or rank < 1:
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
    multimodal: bool = False,
) -> None:
    """Replace `folder` with the adapter. `base_fingerprint` is `base`'s before any tokens were added to it."""
    assert tuning.lora
    if config.embedding_norm and not config.tie_embeddings:  # PEFT's base has it folded in. Twice is the same as once
        looked_up = {EMBEDDING, ROWS[EMBEDDING]}
        trained = {name: normed_rows(tensor) if name in looked_up else tensor for name, tensor in trained.items()}
    name, _, revision = (base, "", "") if Path(base).exists() else base.partition("@")
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "inference_mode": True,
        "bias": "none",
        "fan_in_fan_out": config.classic,
        **_lora_settings(config, tuning.lora),
    }
    weights = to_hf_weights(config, trained)
    tensors = {theirs: weights[theirs] for theirs, names in hf_groups(config).items() if tuning.trains(names[0])}
    if config.tie_embeddings and tuning.trains(EMBEDDING):
        tensors[hf_name(config, HEAD)] = trained[EMBEDDING].clone()  # PEFT looks for both
        settings["ensure_weight_tying"] = True
    inner = "model." + TEXT_MODEL * multimodal  # where the base has the modules that are not its head
    if multimodal:
        settings["exclude_modules"] = VISION  # which has a q_proj too
    settings["modules_to_save"] = sorted({key.rpartition(".")[0].replace("model.", inner) for key in tensors}) or None
    for matrix, rows in tuning.row_parameters(config).items():
        module = hf_name(config, matrix).removesuffix(".weight")
        tensors[f"{module}.token_adapter.{_ROWS}"] = trained[rows]
        settings.setdefault("trainable_token_indices", {})[
            module.removeprefix("model.").removeprefix("transformer.")
        ] = tuning.token_ids
    tensors |= _low_rank_tensors(trained, config)

    metadata = {"format": "pt", _POSITIONS: json.dumps({name: asdict(config)[name] for name in _POSITION_FIELDS})}
    if base_fingerprint:
        metadata[_FINGERPRINT] = base_fingerprint
    stored = {_PREFIX + key.replace("model.", inner): tensor.detach().contiguous() for key, tensor in tensors.items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder) as temporary:
        temporary.mkdir()
        write_json(temporary / CONFIG, settings)
        save_file(stored, temporary / WEIGHTS, metadata)
        shutil.copymode(temporary / CONFIG, temporary / WEIGHTS)  # safetensors makes it private
        if tokenizer:
            save_tokenizer(tokenizer, temporary)
        if folder.is_dir():  # keep the user's other files
            ours = {*os.listdir(temporary), *TOKENIZER_FILES, *OVERRIDING_FILES}
            for name in set(os.listdir(folder)) - ours:
                (shutil.copytree if (folder / name).is_dir() else shutil.copy2)(folder / name, temporary / name)


def _lora_settings(config: ArgonneConfig, lora: Lora) -> dict[str, Any]:
    modules = [hf_name(config, target) for target in lora.targets]
    short = modules if config.classic else [module.partition(".")[2] for module in modules]  # GPT-2 has two c_proj
    settings = {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(set(short)),
    }
    joined = modules.count("attn.c_attn")
    if joined > 1:
        settings |= {"rank_pattern": {"c_attn": joined * lora.rank}, "alpha_pattern": {"c_attn": joined * lora.alpha}}
    return settings


def _low_rank_tensors(trained: Mapping[str, Tensor], config: ArgonneConfig) -> dict[str, Tensor]:
    """Our A and B matrices by PEFT's names. For GPT-2's fused c_attn, the As are stacked and B is block-diagonal."""
    tensors = {}
    for theirs, names in hf_groups(config).items():
        stems = [name.replace(".weight", ".adapter") for name in names]
        if a := [trained[f"{stem}.a"] for stem in stems if f"{stem}.a" in trained]:
            no_update = torch.zeros(config.n_embd, 0)  # for a part of c_attn that has no adapter
            b = [trained.get(f"{stem}.b", no_update) for stem in stems]
            module = theirs.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.cat(a)
            tensors[f"{module}.lora_B.weight"] = torch.block_diag(*b)
    return tensors


def open_adapter(folder: str | Path, open_base: Callable[[str], SavedModel]) -> SavedModel:
    """Merge the adapter into its base, in fp32. `open_base` opens the model that the adapter names."""
    folder = Path(folder)
    settings = _read_settings(folder)
    tensors, metadata = _read_tensors(folder)
    base = _open_base(folder, settings.base, metadata.get(_FINGERPRINT), open_base)
    if _POSITIONS in metadata:
        base = replace(base, config=_with_positions(base.config, metadata[_POSITIONS], folder))
    try:
        config, weights = _merge(base, tensors, settings)
    except UserError as error:
        raise UserError(f"the adapter in {folder} doesn't fit its base, {settings.base}: {error}") from error
    own = tokenizer_for(folder, config.vocab_size)
    tokenizer = inherit_settings(own, base.tokenizer) if own and base.tokenizer else own or base.tokenizer
    if tokenizer and tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer in {folder} has {tokenizer.vocab_size} tokens, but the adapter and its base have rows for "
            f"{config.vocab_size}. Save the adapter again with its embedding and head in modules_to_save."
        )
    return SavedModel(config, weights, tokenizer)


def _open_base(folder: Path, name: str, fingerprint: str | None, open_base: Callable[[str], SavedModel]) -> SavedModel:
    try:
        if fingerprint is None:
            return open_base(name)
        if found := find_base(name, fingerprint, folder.absolute().parent, open_base):
            return found[1]
    except UserError as error:
        fix = f"If the base has moved, correct base_model_name_or_path in {folder / CONFIG}."
        raise UserError(f"the base of the adapter in {folder} can't be opened: {error} {fix}") from error
    raise UserError(
        f"{name} has changed since the adapter in {folder} was trained on it. "
        f"Name the original in base_model_name_or_path in {folder / CONFIG}, or use the run's final/ folder."
    )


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
            if re.fullmatch(rf"(.*\.)?({pattern.replace(TEXT_MODEL, '')})", module):
                return value
        except re.error as error:
            raise UserError(f"{pattern!r} in {CONFIG} is not a regular expression.") from error
    return default


def _read_settings(folder: Path) -> AdapterSettings:
    """Read adapter_config.json, and refuse any option that changes the result and that we don't implement."""
    path = folder / CONFIG
    values = {"peft_type": "LORA"} | read_json(path)  # so that another method is the first thing to be refused
    given = {}
    for option, value in values.items():
        if option in AdapterSettings.__dataclass_fields__:
            if value is not None or option in ("r", "lora_alpha"):  # null is an option that is off, but for these
                given[option] = value
        elif option not in _NO_EFFECT and not _is_supported(option, value):
            raise UserError(
                f"{path} sets {option} to {value!r}, which Argonne doesn't support. "
                "Merge the adapter with PEFT's merge_and_unload(), save the model, and give that folder."
            )
    if not given.get("base_model_name_or_path"):
        raise UserError(f"{path} doesn't say which model it adapts. Set base_model_name_or_path to a path or Hub id.")
    try:
        settings = from_dict(AdapterSettings, given)
    except UserError as error:
        raise UserError(f"{path}: {error}.") from error
    if os.path.isdir(settings.base) and folder.samefile(settings.base):
        raise UserError(f"{path} names its own folder as its base. Correct base_model_name_or_path.")
    return settings


def _is_supported(option: str, value: Any) -> bool:
    if option == "init_lora_weights" and isinstance(value, str):
        value = value.lower()
    return value in _SUPPORTED.get(option, (None, False, {}, []))


def _read_tensors(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The adapter's tensors by the base's names for their modules, and their file's metadata."""
    path = next((folder / name for name in (WEIGHTS, OLDER_WEIGHTS) if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{folder} has {CONFIG} but no {WEIGHTS}. Copy the whole adapter.")
    # After a resize PEFT saves a wrapped embedding again, with the original beside it, and reads neither copy.
    stored = {name: tensor for name, tensor in open_file(path).items() if not _COPIES.search(name)}
    if not stored or not all(tensor.shape for tensor in stored.values()):
        raise UserError(f"{path} doesn't hold an adapter's tensors. Save the adapter again.")
    tensors = {_WRAPPERS.sub("", name): tensor.read() for name, tensor in text_tensors(stored).items()}
    metadata = safe_open(path, "pt").metadata() if path.name == WEIGHTS else None
    return tensors, metadata or {}


def _merge(
    base: SavedModel, tensors: dict[str, Tensor], settings: AdapterSettings
) -> tuple[ArgonneConfig, LazyWeights]:
    """Merge `tensors` into `base`, popping each as it is used. One that is left over is an error."""
    config = replace(base.config, tie_embeddings=False)  # an adapter may untie the embedding and the head
    shapes = config.parameter_shapes()
    whole = _take_whole(config, tensors, settings)
    _take_rows(base, tensors, whole, settings)
    if EMBEDDING in whole:
        config = replace(config, vocab_size=len(whole[EMBEDDING]))
    changes = _take_changes(config, tensors, settings)
    if tensors:
        raise UserError(f"{min(tensors)} belongs to no layer of the base.")
    if base.config.tie_embeddings and _stays_tied(whole, changes, settings):
        config = replace(config, tie_embeddings=True)
    for name, shape in config.parameter_shapes().items():
        _check_shape(hf_name(config, name), whole[name].shape if name in whole else shapes[name], shape)
    return config, merged_weights(base, config, whole, changes)


def _take_whole(config: ArgonneConfig, tensors: dict[str, Tensor], settings: AdapterSettings) -> dict[str, Tensor]:
    """Pop the weights that replace the base's."""
    whole: dict[str, Tensor] = {}
    for theirs, names in hf_groups(config).items():
        if theirs in tensors:
            tensor = tensors.pop(theirs)
            if is_transposed(config, names[0]):
                tensor = tensor.transpose(0, -1)
            whole |= zip(names, tensor.tensor_split(len(names)), strict=True)
            continue
        for module in settings.modules_to_save:  # PEFT too ignores one that the model lacks
            if f".{theirs}".endswith(f".{module}.weight"):
                raise UserError(f"modules_to_save lists {module}, but the adapter has no weights for it.")
    return whole


def _take_rows(
    base: SavedModel, tensors: dict[str, Tensor], whole: dict[str, Tensor], settings: AdapterSettings
) -> None:
    """Pop the rows of `trainable_token_indices`, and put each matrix that they change into `whole`."""
    for name in (EMBEDDING, HEAD):
        module = hf_name(base.config, name).removesuffix(".weight")
        rows = tensors.pop(f"{module}.{_ROWS}", None)
        if rows is None:
            continue
        ids = settings.trainable_token_indices
        if isinstance(ids, dict):
            ids = next((listed for key, listed in ids.items() if module.endswith(key)), ())
        matrix = whole[name] if name in whole else base.weight(name)
        if not ids or rows.shape != (len(ids), matrix.shape[-1]) or min(ids) < 0 or max(ids) >= len(matrix):
            raise UserError(f"trainable_token_indices doesn't match the {len(rows)} rows stored for {module}.")
        whole[name] = replace_rows(ids, rows, matrix.float())
        if base.config.tie_embeddings and hf_name(base.config, HEAD).replace("weight", _ROWS) not in tensors:
            whole[HEAD] = whole[name]


def _take_changes(config: ArgonneConfig, tensors: dict[str, Tensor], settings: AdapterSettings) -> dict[str, Change]:
    """Pop each module's A and B, and its magnitudes under DoRA."""
    changes: dict[str, Change] = {}
    shapes = config.parameter_shapes()
    for theirs, names in hf_groups(config).items():
        module = theirs.removesuffix(".weight")
        is_lookup = names[0].startswith("embedding.")
        form = "{}.lora_embedding_{}" if is_lookup else "{}.lora_{}.weight"
        a, b = (tensors.pop(form.format(module, part), None) for part in "AB")
        if a is None and b is None:
            continue
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise UserError(f"{module} needs an A and a B matrix of one rank.")
        magnitudes = tensors.pop(f"{module}.lora_magnitude_vector", None)
        if magnitudes is not None and magnitudes.shape != b.shape[:1]:
            raise UserError(f"{module} needs a DoRA magnitude for each of its outputs.")
        if is_lookup:  # whose weight is [in, out]
            a, b = b.T, a.T
        scale = settings.scale(module, len(a))
        for name, rows in zip(names, b.tensor_split(len(names)), strict=True):
            _check_shape(theirs, (len(rows), a.shape[1]), shapes[name])
            changes[name] = partial(add_low_rank, a, rows, scale)
        if magnitudes is not None:
            for name, norms in zip(names, magnitudes.chunk(len(names)), strict=True):
                changes[name] = partial(_dora, changes[name], norms, 0 if is_lookup else 1)
    return changes


def _dora(update: Change, magnitudes: Tensor, inputs_dim: int, weight: Tensor) -> Tensor:
    weight = update(weight)
    return weight * magnitudes.float().unsqueeze(inputs_dim) / weight.norm(dim=inputs_dim, keepdim=True)


def _stays_tied(whole: dict[str, Tensor], changes: dict[str, Change], settings: AdapterSettings) -> bool:
    if EMBEDDING in changes or HEAD in changes:
        return False
    if HEAD in whole:
        return EMBEDDING in whole and torch.equal(whole[EMBEDDING], whole[HEAD])
    # PEFT ensures the tie only for a module of one of these names, so not for GPT-2's `wte`.
    known = any(module.endswith(("embed_tokens", "lm_head")) for module in settings.modules_to_save)
    return EMBEDDING not in whole or (settings.ensure_weight_tying and known)


def _check_shape(name: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise UserError(f"{name} would have shape {list(found)}, where {list(needed)} is needed.")
