"""Write a tokenizer to GGUF. llama.cpp implements each pre-tokenizer itself, and selects it by name."""

import json
from typing import Any

from gguf import TokenType

from mixtune.data.tokenizer import Tokenizer

_SENTENCEPIECE = "default"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# (The pre-tokenizer's steps, `ignore_merges`) -> llama.cpp's name.
_NAMES = {
    (("bytes by words",), False): "gpt-2",
    (("digits", "bytes by words"), False): "smollm",
    ((_WORDS % "{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % "{1,3}", "bytes"), False): "dbrx",
    ((_WORDS % "", "bytes"), False): "qwen2",
}


def _steps(part: dict[str, Any] | None, inner: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(inner, [part])


def _described(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes by words" if step["use_regex"] else "bytes"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex")
    return "digits" if step["type"] == "Digits" and step["individual_digits"] else None


def rules(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for how this tokenizer splits text, if it is known here."""
    definition = json.loads(tokenizer.description.definition or "{}")
    if (model := definition.get("model", {})).get("type") == "BPE":
        pre_tokenizers = _steps(definition["pre_tokenizer"], "pretokenizers")
        normalizers = {step["type"] for step in _steps(definition["normalizer"], "normalizers")}
        if model["byte_fallback"] and "▁" in model["vocab"] and normalizers <= {"Prepend", "Replace"}:
            if all(step["type"] == "Metaspace" for step in pre_tokenizers):
                return _SENTENCEPIECE
        elif normalizers <= {"NFC"}:
            steps: Any = tuple(map(_described, pre_tokenizers))
            if name := _NAMES.get((steps, model["ignore_merges"])):
                return name
    return None


def adds_start(tokenizer: Tokenizer) -> bool:
    """Whether to add BOS. llama.cpp adds it to chats too, so only if the chat template does."""
    start = tokenizer.description.start_ids
    (prompt,) = tokenizer.encode_prompts([[{"role": "user", "content": "a"}]])
    return len(start) == 1 and prompt[:1] == start


def add(writer: Any, tokenizer: Tokenizer, rows: int, stop_ids: list[int]) -> None:
    """For a model with `rows` embeddings."""
    name, definition = rules(tokenizer), json.loads(str(tokenizer.description.definition))
    model = definition["model"]
    tokens, kinds = [f"[PAD{id}]" for id in range(rows)], [TokenType.UNUSED] * rows
    for token, id in model["vocab"].items():
        is_byte = name == _SENTENCEPIECE and token.startswith("<0x") and len(token) == 6
        tokens[id], kinds[id] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in definition["added_tokens"]:
        is_control = added["special"] or added["id"] in stop_ids
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    writer.add_tokenizer_model("llama" if name == _SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if name == _SENTENCEPIECE:  # It merges by the score of the result.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.hf.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    first, eos = tokenizer.description.start_ids[:1] or [tokenizer.hf.bos_token_id], tokenizer.eos_id
    writer.add_bos_token_id(eos if first[0] is None else first[0])
    writer.add_add_bos_token(adds_start(tokenizer))
    writer.add_add_eos_token(False)
    # GGUF has three keys for stop tokens. Those of the template go first.
    ends = dict.fromkeys([*tokenizer.stop_ids, *stop_ids])
    setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add_end, id in zip(setters, ends, strict=False):
        add_end(id)
    writer.add_chat_template(tokenizer.description.chat_template)
