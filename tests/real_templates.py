"""The chat templates that the trl package ships, read in place, and tokenizers to go with them."""

import importlib.util
import re
from pathlib import Path

FOLDER = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The models' own tokenizers are not at hand, so whatever looks like a token in a template is taken for one.
_TOKEN = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|</?(?:s|think|tool_call|assistant|user|sop)>|<(?:start|end)_of_\w+>"
    r"|\[/?[A-Z_]{4,}\]"
)
_NOT_SPECIAL = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokens(template):
    return sorted({"<s>", "</s>", *_TOKEN.findall(template)})


def make_tokenizer(template):
    """A transformers tokenizer of single bytes and the template's tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([token for token in tokens(template) if token not in _NOT_SPECIAL])
    backend.add_tokens([token for token in tokens(template) if token in _NOT_SPECIAL])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
