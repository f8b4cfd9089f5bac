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
        own: Any = load_tokenizer(dataclasses.replace(model, tokenizer=TokenizerConfig(), add_tokens=[])).hf
    except UserError:  # Having none is one reason to name another.
        return []
    known = own.get_vocab()
    return sorted(id for token, id in tokenizer.hf.get_vocab().items() if known.get(token) != id)


@torch.no_grad()
def start_added_tokens(network: Any, model: Model) -> None:
    """Give each of `model.add_tokens` the mean rows of the tokens that spelled it before.

    Random rows would make it the likeliest token of a model whose logits are all far below 0, as GPT-2's are.
    """
    if not model.add_tokens:
        return
    old, new = (load_tokenizer(each).hf for each in (dataclasses.replace(model, add_tokens=[]), model))
    ends = [network.get_input_embeddings(), network.get_output_embeddings()]
    tables = {value for end in ends if end is not None for value in lazy.settle(end).parameters()}
    known = old.get_vocab()
    for token in model.add_tokens:
        if token not in known and (pieces := old.encode(token, add_special_tokens=False)):
            for table in tables:
                table[new.convert_tokens_to_ids(token)] = table[pieces].mean(0)
