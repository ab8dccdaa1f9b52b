"""Tiny base models to fine-tune, made and loaded by transformers, which is the reference."""

from dataclasses import replace

import tokenizers
import torch

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import save_tokenizer
from tests.model.models import materialized

VOCAB = 257
IDS = torch.randint(VOCAB, (2, 12), generator=torch.Generator().manual_seed(0))


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|end_of_text|>"])
    return Tokenizer(backend.to_str(), end_id=VOCAB - 1)


def with_tokens(tokenizer, *tokens):
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.add_tokens(list(tokens))
    return replace(tokenizer, definition=backend.to_str())


def save_base(folder, family="llama", tied=False, vocab=VOCAB, seed=0, layers=2):
    import transformers

    if family == "gpt2":
        shape = {"n_embd": 32, "n_layer": layers, "n_head": 4, "n_positions": 128}
        shape |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        shape = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
        shape |= {"intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 128}
    if family == "qwen3_moe":
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if family in ("mistral", "olmo3", "gemma3_text"):
        shape["sliding_window"] = 5
    if family == "smollm3":
        shape["no_rope_layer_interval"] = 2
    ids = {"pad_token_id": None, "bos_token_id": VOCAB - 1, "eos_token_id": VOCAB - 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab, tie_word_embeddings=tied, **shape, **ids)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    shake(model.parameters())  # or biases would be 0, and norms 1
    model.save_pretrained(folder)
    save_tokenizer(byte_tokenizer(), folder)
    return folder


@torch.no_grad()
def shake(parameters):
    generator = torch.Generator().manual_seed(1)
    for parameter in parameters:
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)


def load_stock(folder, vocab=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    if vocab and vocab > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return model


def load_with_peft(base, adapter, vocab=None, **options):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_stock(base, vocab), adapter, **options)


def gpt_of(saved, tuning=None, frozen_dtype=torch.float32, **options):
    return materialized(saved.config, tuning, saved.weights, frozen_dtype, **options)


def trained_in(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def logits_of(model, ids=IDS):
    return gpt_of(model).eval()(ids)[0]
