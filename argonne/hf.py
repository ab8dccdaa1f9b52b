"""Import this to register the original Argonne's model_type, "argonne", with transformers' Auto classes.

That model is GPT-2 under other names, so it loads as a stock `GPT2LMHeadModel`, with its cache and sampling.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download

from argonne.data.tokenizer.files import TOKENIZER_FILES, read_tokenizer
from argonne.data.tokenizer.settings import special_ids
from argonne.errors import UserError, import_extra
from argonne.interop.families import ORIGINAL
from argonne.interop.hf_config import from_hf_config, to_hf_config
from argonne.interop.hf_weights import PICKLE_FILES, SAFETENSORS_FILES, open_weights, to_hf_weights
from argonne.interop.original import find_tokenizer, from_original
from argonne.model.config import ArgonneConfig

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "argonne.hf")

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class OriginalConfig(transformers.PreTrainedConfig):
    model_type = ORIGINAL.model_type

    vocab_size: int = ArgonneConfig.vocab_size
    block_size: int = ArgonneConfig.block_size
    n_layer: int = ArgonneConfig.n_layer
    n_head: int = ArgonneConfig.n_head
    n_embd: int = ArgonneConfig.n_embd
    dropout: float = ArgonneConfig().dropout


class OriginalModel:
    """Implements the two constructors that the Auto classes call. Both return a `GPT2LMHeadModel`."""

    config_class = OriginalConfig

    @classmethod
    def from_pretrained(cls, source: str | Path, *, config: OriginalConfig | None = None, **options: Any) -> Any:
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        folder = _find_folder(source, options.pop("subfolder", None) or "", hub)
        config = config or OriginalConfig.from_pretrained(folder)
        ours = from_hf_config(config.to_dict(), f"config.json of {source}")
        weights = to_hf_weights(ours, from_original(ours, open_weights(folder), folder))
        tokenizer = read_tokenizer(folder) or find_tokenizer(folder)
        gpt2 = _gpt2_config(config, ours, special_ids(tokenizer) if tokenizer else {})
        return transformers.GPT2LMHeadModel.from_pretrained(None, config=gpt2, state_dict=dict(weights), **options)

    @classmethod
    def _from_config(cls, config: OriginalConfig, **options: Any) -> Any:
        gpt2 = _gpt2_config(config, from_hf_config(config.to_dict(), "the config"), {})
        return transformers.AutoModelForCausalLM.from_config(gpt2, **options)


def _find_folder(source: str | Path, subfolder: str, hub: dict[str, Any]) -> Path:
    """A local folder, or a download that honours transformers' options such as `token` and `cache_dir`."""
    if not os.path.isdir(source):
        names = (*TOKENIZER_FILES, *SAFETENSORS_FILES, *PICKLE_FILES)
        source = snapshot_download(str(source), allow_patterns=[str(Path(subfolder, name)) for name in names], **hub)
    if not (folder := Path(source, subfolder)).is_dir():
        raise UserError(f"{source} has no subfolder {subfolder!r}.")
    return folder


def _gpt2_config(config: OriginalConfig, ours: ArgonneConfig, tokenizer_ids: dict[str, Any]) -> Any:
    ids = dict.fromkeys(_SPECIAL_IDS) | tokenizer_ids
    ids |= {name: id_ for name in _SPECIAL_IDS if (id_ := getattr(config, name, None)) is not None}
    outputs = {"output_hidden_states": config.output_hidden_states, "output_attentions": config.output_attentions}
    return transformers.GPT2Config(**to_hf_config(ours), **ids, **outputs, dtype=config.dtype)


transformers.AutoConfig.register(ORIGINAL.model_type, OriginalConfig, exist_ok=True)
# The original registered its whole model, head included, with both.
transformers.AutoModel.register(OriginalConfig, OriginalModel, exist_ok=True)
transformers.AutoModelForCausalLM.register(OriginalConfig, OriginalModel, exist_ok=True)
