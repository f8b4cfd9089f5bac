"""How the tokenizer in use lines up with the embeddings that the base model has."""

import dataclasses
from typing import Any

import torch

from mixtune.config.training import Model, TokenizerConfig
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.errors import UserError
from mixtune.models import lazy


def changed_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The ids that the model's own tokenizer lacks or gives to another token, where both can be read."""
    if not (model.tokenizer.name or model.tokenizer._target_ or model.add_tokens) or tokenizer.hf is None:
        return []
    try:
        base: Any = load_tokenizer(dataclasses.replace(model, tokenizer=TokenizerConfig(), add_tokens=[])).hf
    except UserError:  # The base may have no tokenizer, which is one reason to name another.
        return []
    known = base.get_vocab()
    return sorted(id for token, id in tokenizer.hf.get_vocab().items() if known.get(token) != id)


@torch.no_grad()
def start_added_tokens(network: Any, model: Model) -> None:
    """Initialise each of `model.add_tokens` with the mean embedding of the tokens that it replaces.

    Random rows would make it the likeliest token of a model whose logits are all far below 0, as GPT-2's are.
    """
    if not model.add_tokens:
        return
    old, new = (load_tokenizer(spec).hf for spec in (dataclasses.replace(model, add_tokens=[]), model))
    ends = [network.get_input_embeddings(), network.get_output_embeddings()]
    tables = {value for end in ends if end is not None for value in lazy.settle(end).parameters()}
    known = old.get_vocab()
    for token in model.add_tokens:
        if token not in known and (pieces := old.encode(token, add_special_tokens=False)):
            for table in tables:
                table[new.convert_tokens_to_ids(token)] = table[pieces].mean(0)
