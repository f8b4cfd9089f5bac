"""Load a library's or a user's tokenizer object, and describe it in plain values."""

import copy
import dataclasses
import json
import operator
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.config.training import Model
from mixtune.data.chat.jinja import PLAIN_TEMPLATE, check_arguments, with_arguments
from mixtune.data.readers.streams import blame
from mixtune.errors import UserError
from mixtune.imports import load_target

# Set in an export's tokenizer_config.json: load tokenizer.json unchanged, as training used it. For a few
# model types, AutoTokenizer would replace its rules with that type's defaults.
VERBATIM = "mixtune_verbatim"


@dataclasses.dataclass
class Description:
    """All that decides a tokenizer's ids. With `definition`, it works without importing transformers."""

    definition: str | None  # tokenizer.json, where `tokenizers` is behind it.
    vocab_size: int
    eos_id: int
    start_ids: list[int]  # What the tokenizer puts in front of a text.
    specials: dict[str, int]
    markers: dict[str, int]  # The special tokens, and other added ones that could end a reply.
    variables: dict[str, str]  # `eos_token` and the like, for the chat template.
    chat_template: str
    tool_template: str | None = None


def is_transformers(loaded: Any) -> bool:
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in type(loaded).__mro__)


def source_of(model: Model) -> tuple[str, str | None]:
    """The hub id or folder of the tokenizer, and its revision."""
    if model.tokenizer.name:
        return model.tokenizer.name, None
    adapter = _local_file(model, "adapter_config.json")
    if adapter and not adapter.with_name("tokenizer_config.json").exists():  # peft saves no tokenizer.
        settings = files.read_json(adapter)
        return settings.get("base_model_name_or_path") or model.name, settings.get("revision")
    return model.name, model.revision


def _local_file(model: Model, name: str) -> Path | None:
    if os.path.isdir(model.name):
        return Path(model.name, name) if Path(model.name, name).exists() else None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is no hub id, which loading will say.
        if isinstance(cached := try_to_load_from_cache(model.name, name, revision=model.revision), str):
            return Path(cached)
    return None


def load(model: Model) -> Any:
    if target := model.tokenizer._target_:
        build = load_target(target, "model.tokenizer._target_")
        with blame(f"model.tokenizer._target_: {target}"):
            loaded = build(**copy.deepcopy(model.tokenizer.args))
    else:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        name, revision = source_of(model)
        try:
            loaded = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=model.trust_remote_code, **model.tokenizer.args
            )
            if loaded.init_kwargs.get(VERBATIM) and type(loaded) is not PreTrainedTokenizerFast:
                loaded = PreTrainedTokenizerFast.from_pretrained(name, revision=revision)
        except Exception as error:
            raise UserError(
                f"cannot load the tokenizer of '{name}': {error}\n"
                "Check model.name, or set model.tokenizer.name."
            ) from None
        if len(loaded) <= len(loaded.added_tokens_decoder):  # What transformers makes of missing files.
            raise UserError(f"'{name}' holds no tokenizer. Set model.tokenizer.name.")
        _set_languages(loaded)
    if model.add_tokens:
        _add_tokens(loaded, model.add_tokens)
    if is_transformers(loaded):
        starts = added_ids(loaded)[0] == [loaded.bos_token_id]
        template = given_template(model) or loaded.chat_template or _plain_template(starts)
        loaded.chat_template = _with_arguments(template, model)
    return loaded


def _set_languages(hf: Any) -> None:
    """NLLB, mBART and M2M100 mark each text with its language."""
    if not hasattr(hf, "tgt_lang"):
        return
    if hf.tgt_lang is None:
        hf.tgt_lang = hf.src_lang
        console.notice(
            f"prompts and replies are both marked as {hf.src_lang}. For other languages, set "
            "model.tokenizer.args.src_lang and .tgt_lang."
        )
    known = getattr(hf, "lang_code_to_id", None) or hf.get_vocab()
    for name in ("src_lang", "tgt_lang"):
        if getattr(hf, name) not in known:  # It would become the unknown token.
            raise UserError(
                f"model.tokenizer.args.{name}: the tokenizer has no language '{getattr(hf, name)}'."
            )


def _add_tokens(loaded: Any, tokens: list[str]) -> None:
    from tokenizers import AddedToken, Regex, decoders, pre_tokenizers

    # Adding a special token again would make it an ordinary one.
    known, vocabulary = loaded.get_added_vocab(), loaded.get_vocab()
    new = [word for word in tokens if word not in known]
    loaded.add_tokens([AddedToken(word, normalized=False) for word in new])
    backend = getattr(loaded, "backend_tokenizer", None)
    # A byte-level decoder misreads the ö in an added token as its own code for one byte.
    misread = [
        word
        for word in new
        if backend and backend.decoder and backend.decoder.decode([word]).strip() != word.strip()
    ]
    if not (misread and '"ByteLevel"' in backend.decoder.__getstate__().decode()):  # type: ignore[union-attr]
        return
    for token in filter(vocabulary.__contains__, misread):
        raise UserError(f"model.add_tokens: this tokenizer spells other bytes as '{token}'. Remove that one.")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    escaped = {word: "".join(f"\\x{{{ord(letter):x}}}" for letter in word) for word in misread}
    steps = [decoders.Replace(Regex(f"\\A{escaped[word]}\\z"), spell(word)[0][0]) for word in misread]
    backend.decoder = decoders.Sequence([*steps, backend.decoder])  # type: ignore[union-attr]


def _with_arguments(template: Any, model: Model) -> Any:
    """`template` is one, or several by name."""
    arguments = model.chat_template_args
    if isinstance(template, str):
        check_arguments([template], arguments)
        return with_arguments(template, arguments)
    check_arguments(list(template.values()), arguments)
    return {name: with_arguments(text, arguments) for name, text in template.items()}


def _plain_template(starts: bool) -> str:
    return ("{{ bos_token }}" if starts else "") + PLAIN_TEMPLATE


def given_template(model: Model) -> str | None:
    template = model.chat_template
    if template and os.path.isfile(template):
        with blame(f"model.chat_template: reading {template}"):
            return Path(template).read_text(encoding="utf-8-sig")
    if template and "{{" not in template and "{%" not in template:
        raise UserError(f"model.chat_template: '{template}' is neither a file nor a Jinja template.")
    return template


def added_ids(hf: Any, role: str = "text") -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a `text` or a `text_target`, and after it."""
    bare, whole = (hf(**{role: "a"}, add_special_tokens=adds)["input_ids"] for adds in (False, True))
    places = (at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
    return next(((whole[:at], whole[at + len(bare) :]) for at in places), ([], []))


def has_token_types(hf: Any) -> bool:
    """Whether the second text of a pair is marked as in BERT: from after the first end token on."""
    pair = hf("a", "b")
    ids, types = pair["input_ids"], pair.get("token_type_ids")
    first = ids.index(ids[-1]) + 1
    return types == [0] * first + [1] * (len(ids) - first) and first < len(ids)


def describe_transformers(hf: Any) -> Description:
    end = hf.eos_token or hf.sep_token
    if end is None:
        raise UserError("the tokenizer has no end token. Set model.tokenizer.name.")
    end_id = hf.convert_tokens_to_ids(end)
    definition = None
    if type(getattr(hf, "backend_tokenizer", None)).__module__ == "tokenizers":
        parsed = json.loads(hf.backend_tokenizer.to_str())
        definition = json.dumps(parsed | {"truncation": None, "padding": None, "post_processor": None})
    added = hf.added_tokens_decoder
    specials = {token.content: id for id, token in added.items() if token.special} | {end: end_id}
    bracketed = {token.content: id for id, token in added.items() if token.content.startswith(("<", "["))}
    templates = hf.chat_template if isinstance(hf.chat_template, dict) else {"default": hf.chat_template}
    if "default" not in templates:
        raise UserError("the model has several chat templates and no default. Set model.chat_template.")
    return Description(
        definition=definition,
        vocab_size=max(hf.get_vocab().values()) + 1,
        eos_id=end_id,
        start_ids=added_ids(hf)[0],
        specials=dict(sorted(specials.items())),
        markers=dict(sorted((bracketed | specials).items())),
        variables={
            name: token for name, token in sorted(hf.special_tokens_map.items()) if isinstance(token, str)
        },
        chat_template=templates["default"],
        tool_template=templates.get("tool_use"),
    )


def describe_custom(custom: Any, model: Model, template: str | None) -> Description:
    where = f"model.tokenizer._target_: {model.tokenizer._target_}"
    missing = [name for name in ("encode", "decode", "vocab_size", "eos_id") if not hasattr(custom, name)]
    if missing:
        raise UserError(
            f"{where} has no {', '.join(missing)}. A tokenizer needs encode(text) -> ids, "
            "decode(ids) -> text, vocab_size and eos_id."
        )
    with blame(where):
        vocab_size, eos_id = operator.index(custom.vocab_size), operator.index(custom.eos_id)
        start_ids = [] if getattr(custom, "bos_id", None) is None else [operator.index(custom.bos_id)]
        tokens = getattr(custom, "special_tokens", {})
        specials = {str(name): operator.index(id) for name, id in tokens.items()}
    variables = {}
    for name, id in [("eos", eos_id), *(("bos", id) for id in start_ids)]:
        variables[f"{name}_token"] = next((text for text in specials if specials[text] == id), f"<|{name}|>")
        specials[variables[f"{name}_token"]] = id
    if not all(0 <= id < vocab_size for id in specials.values()):
        raise UserError(f"{where} has a special token outside its vocab_size of {vocab_size}: {specials}.")
    template = template or getattr(custom, "chat_template", None) or _plain_template(bool(start_ids))
    return Description(
        None, vocab_size, eos_id, start_ids, specials, specials, variables, _with_arguments(template, model)
    )
