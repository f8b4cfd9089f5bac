"""How the tokenizer in use lines up with the embeddings that the base model has."""

import dataclasses
from typing import Any

from mixtune.config.training import Model, TokenizerConfig
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.errors import UserError


def changed_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The ids that the model's own tokenizer lacks or gives to another token, where both can be read."""
    if not (model.tokenizer.name or model.tokenizer._target_) or tokenizer.hf is None:
        return []
    try:
        own: Any = load_tokenizer(dataclasses.replace(model, tokenizer=TokenizerConfig())).hf
    except UserError:  # Having none is one reason to name another.
        return []
    known = own.get_vocab()
    return sorted(id for token, id in tokenizer.hf.get_vocab().items() if known.get(token) != id)
