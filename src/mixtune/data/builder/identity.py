"""Hash all that a source's tokens depend on into its cache key."""

import dataclasses
import importlib.metadata
import inspect
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune.config.sources import Source
from mixtune.config.training import Model
from mixtune.data import notes
from mixtune.data.readers.locations import File, readable
from mixtune.data.store.cache import TOKENS_VERSION
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.data.tokenizer.description import Description, given_template, source_of
from mixtune.files import hash_stream
from mixtune.imports import load_target, stored_code

_LARGE = 2**26  # Bytes; a larger file is hashed again only when its size or times change.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
# These decide where the records lie and which rows are made of the tokens, but not the tokens.
_NOT_IN_KEY = (
    *("path", "streaming", "weight", "max_epochs", "head"),
    *("holdout", "eval_path", "eval_split", "shuffle", "reward", "teacher", "exclude"),
)
# These decide which record has which number.
_NUMBERING = (
    *("hub", "config", "split", "revision", "_target_", "args", "version", "encoding", "delimiter"),
    *("quotes", "columns", "sheet", "field", "split_on"),
)
_LATER_KEYS = ("sheet", "chosen", "rejected", "label")


def stat_of(path: str) -> list[int]:
    stat = os.stat(path)
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def hash_file(path: str, cache_dir: str) -> str:
    with readable(path):
        stat = stat_of(path)
    note = notes.path(cache_dir, "file", path)
    if stat[0] > _LARGE and (known := notes.recall(note)) and known.get("stat") == stat:
        return known["hash"]
    with readable(path), open(path, "rb") as file:
        digest = hash_stream(file).hexdigest()
    if stat[0] > _LARGE:
        notes.remember(note, stat=stat, hash=digest)
    return digest


def _file_identity(file: File, cache_dir: str) -> Any:
    if file.is_local:
        return hash_file(file.path, cache_dir)
    if tag := next(filter(None, map(file.info.get, ("ETag", "etag", "md5Hash", "crc32c", "blob_id"))), None):
        return file.name, file.info.get("size"), tag
    with readable(file.name), file.open(seekable=False) as remote:
        return hash_stream(remote).hexdigest()


def _folder_identity(folder: str, cache_dir: str, pattern: str, skip: tuple[str, ...] = ()) -> dict[str, str]:
    paths = {path.relative_to(folder): path for path in Path(folder).glob(pattern) if path.is_file()}
    return {
        str(name): hash_file(str(path), cache_dir)
        for name, path in paths.items()
        if path.suffix not in skip and not any(part.startswith(".") for part in name.parts)
    }


def _named_files(value: Any, cache_dir: str) -> list[str]:
    """The hashes of the files that arguments name, such as a vocabulary or a side table."""
    if isinstance(value, dict | list):
        items = [value[name] for name in sorted(value, key=str)] if isinstance(value, dict) else value
        return [digest for item in items for digest in _named_files(item, cache_dir)]
    return [hash_file(value, cache_dir)] if isinstance(value, str) and os.path.isfile(value) else []


def code_identity(target: str, arguments: Any, key: str, cache_dir: str) -> Any:
    """The module of `target`, the user's own modules that it imports, and its arguments' files."""
    loaded = load_target(target, key)
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    roots = [inspect.getmodule(loaded), sys.modules.get(target.replace(":", ".").rpartition(".")[0])]
    hashes: dict[str, str] = {}
    waiting = list(roots)
    if stored := stored_code(target, key):  # Its name is its hash.
        roots, waiting = [], [sys.modules.get(name) for name in stored[0]]
    while waiting:
        module = waiting.pop()
        path = getattr(module, "__file__", None)
        if module is None or not path or module.__name__ in hashes or not os.path.isfile(path):
            continue
        is_users = not path.startswith(installed) and module.__name__.partition(".")[0] != "mixtune"
        if is_users or module in roots:
            hashes[module.__name__] = hash_file(path, cache_dir)
        if is_users:
            waiting += [inspect.getmodule(value) for value in list(vars(module).values())]
    return target, arguments, hashes, _named_files(arguments, cache_dir)


def _content(source: Source, files: list[File], cache_dir: str) -> list[Any]:
    content: list[Any] = [(x.format, _file_identity(x, cache_dir), *(x.members or ())) for x in files]
    if source.hub and os.path.isdir(source.hub):
        content.append(_folder_identity(source.hub, cache_dir, "**/*"))
    return content


def records_key(source: Source, files: list[File], cache_dir: str) -> str:
    """Stands for the records and their order, whatever is then made of them."""
    settings = {name: getattr(source, name) for name in _NUMBERING} | {"split": source.split or "train"}
    content = _content(source, files, cache_dir)
    if source._target_:
        content.append(code_identity(source._target_, source.args, "_target_", cache_dir))
    return notes.key_of(_keys_as_text(settings), _keys_as_text(content))


def source_key(source: Source, files: list[File], where: str, tokenizer: Any, cache_dir: str) -> str:
    settings = {name: value for name, value in dataclasses.asdict(source).items() if name not in _NOT_IN_KEY}
    # Keys that came later count only when set, so that the entries made before them are still found.
    settings = {name: value for name, value in settings.items() if value or name not in _LATER_KEYS}
    settings["split"] = source.split or "train"
    if source.samples(is_sized=not source._target_):  # The index draws the sample from all the tokens.
        settings |= {"max_examples": None, "max_tokens": None}
    elif source.samples():  # Whether the function's records can be read through shows only once it is called.
        settings["shuffle"] = None
    inputs = _content(source, files, cache_dir)
    for name, arguments in (("_target_", source.args), ("transform", source.transform_args)):
        if target := getattr(source, name):
            inputs.append(code_identity(target, arguments, f"{where}.{name}", cache_dir))
    return notes.key_of(_keys_as_text(settings), _keys_as_text(inputs), tokenizer)


def _keys_as_text(value: Any) -> Any:
    """Arguments may mix numbers and text as keys, which cannot be sorted."""
    if isinstance(value, dict):
        return {repr(name): _keys_as_text(item) for name, item in value.items()}
    return [_keys_as_text(item) for item in value] if isinstance(value, list | tuple) else value


def _tokenizer_files(model: Model, cache_dir: str) -> Any:
    """What stands for the tokenizer's files without loading them; None if that cannot be told."""
    name, revision = source_of(model)
    if os.path.isdir(name):
        templates = _folder_identity(name, cache_dir, "additional_chat_templates/*")
        return _folder_identity(name, cache_dir, "*", _WEIGHTS), templates
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # Loading the tokenizer will say what is wrong.
        return name, Path(hf_hub_download(name, "tokenizer_config.json", revision=revision)).parent.name
    return None


def identify_tokenizer(model: Model, cache_dir: str) -> tuple[Tokenizer, str]:
    """The tokenizer and its key. One that was seen before is rebuilt without importing transformers."""
    if target := model.tokenizer._target_:
        tokenizer = load_tokenizer(model)
        code = code_identity(target, model.tokenizer.args, "model.tokenizer._target_", cache_dir)
        return tokenizer, notes.key_of(vars(tokenizer.description), _keys_as_text(code))
    stamp = _tokenizer_files(model, cache_dir)
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    given = given_template(model)
    template = [given, model.chat_template_args] if model.chat_template_args else given
    options = [*model.add_tokens, *filter(None, [_keys_as_text(model.tokenizer.args)])]
    options += [TOKENS_VERSION] if not all(map(str.isascii, model.add_tokens)) else []  # They were misread.
    note = notes.path(cache_dir, "tokenizer", stamp, versions, template, model.trust_remote_code, *options)
    if stamp and (known := notes.recall(note)):
        return Tokenizer(Description(**known["description"]), model), known["key"]
    tokenizer = load_tokenizer(model)
    description = vars(tokenizer.description)
    vocabulary = None if description["definition"] else [tokenizer.hf.get_vocab(), note.stem]
    key = notes.key_of(description, vocabulary)
    if stamp:
        notes.remember(note, key=key, description=description)
    return tokenizer, key
