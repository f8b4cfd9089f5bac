"""Find a model's files, and tell whether they are the ones that were used before. Loads no weights."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from mixtune import files
from mixtune.config.objective import ModelClass, ObjectiveConfig
from mixtune.config.training import Model, is_gguf, model_in
from mixtune.errors import UserError
from mixtune.models import families

# Documents, and a trainer's state.
_NOT_NEEDED = ["*.md", "*.png", "*.jpg", "*.pdf", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.ot", "*.gguf"]
_NOT_NEEDED += ["*.onnx", "*.tflite", "*.gz", "*.zip", "*.jsonl", "training_args.bin", ".*"]
# The ways of storing weights that training can read.
READABLE = (None, "bitsandbytes", "fp8", "mxfp4")


@dataclasses.dataclass
class ModelInfo:
    """Where a model's files are, and what its configs say."""

    name: str  # A folder or a hub id.
    identity: str  # Changes when the weights, the tokenizer or the template do.
    weights: str  # `name`, or the adapter's base.
    commit: str | None  # Of `weights`, on the hub.
    adapter: str | None
    has_tokenizer: bool
    context: int | None  # The most tokens that it takes.
    end_ids: list[int]  # Where its own `generate` stops.
    revision: str | None = None  # The commit of `name` itself, on the hub.
    family: str = families.DECODER
    classes: list[str] = dataclasses.field(default_factory=list)  # Of a classifier.
    start_id: int | None = None  # The first input of an encoder-decoder's decoder.
    width: int | None = None  # Its hidden size.
    model_type: str | None = None
    has_towers: bool = False  # For images or sound.
    quantization: dict[str, Any] | None = None  # Its `quantization_config`.

    def stop_ids(self, model: Model, of_tokenizer: list[int]) -> list[int]:
        """With its own end ids, which are those of its own tokenizer."""
        is_own = not (model.tokenizer.name or model.tokenizer._target_)
        return sorted({*of_tokenizer, *(self.end_ids if is_own else ())})

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.name)

    @property
    def stored_as(self) -> str | None:
        return self.quantization.get("quant_method", "bitsandbytes") if self.quantization else None

    @property
    def model_class(self) -> ModelClass:
        """The class that loads it unchanged."""
        by_family = {
            families.ENCODER: ModelClass.ENCODER,
            families.ENCODER_DECODER: ModelClass.ENCODER_DECODER,
        }
        return ModelClass.CLASSIFIER if self.classes else by_family.get(self.family, ModelClass.DECODER)

    def check_suits(self, objective: ObjectiveConfig) -> None:
        if problem := families.misfit(self.family, objective):
            raise UserError(f"model.name: {self.name} {problem}")
        if (method := self.stored_as) not in READABLE:
            raise UserError(
                f"model.name: {self.name} is quantised with {method}, which mixtune can score but not "
                "train or export. Name the model that it was made from, with model.quantize=nf4 for QLoRA."
            )
        if objective.model is ModelClass.ENCODER_DECODER and self.start_id is None:
            raise UserError(
                f"model.name: {self.name} has no decoder_start_token_id in its config.json, and "
                f"objective={objective.kind} needs one, as T5 and BART have."
            )

    def check_length(self, seq_len: int, limit: int | None) -> None:
        if limit and seq_len and 0 < limit < seq_len:
            raise UserError(
                f"train.seq_len is {seq_len}, but {self.name} has {limit} positions. "
                f"Set train.seq_len={limit} or less."
            )


def find(name: str, revision: str | None, key: str) -> ModelInfo:
    """`name` is a hub id, or the folder of a model, an adapter or a run. `key` is where the user gave it."""
    return _find(model_in(name, key), revision, key, _digest)


def locate(name: str, revision: str | None, key: str) -> ModelInfo:
    """As `find`, but it reads no weights and so gives no identity."""
    return _find(model_in(name, key), revision, key, lambda folder: "")


def find_gguf(name: str, key: str) -> ModelInfo:
    """Only llama.cpp reads the file, so all that is known of it is its identity."""
    if not os.path.isfile(name):
        raise UserError(f"{key}: there is no file {name}.")
    with open(name, "rb") as file:
        return ModelInfo(name, files.hash_stream(file).hexdigest(), name, None, None, False, None, [])


def _find(name: str, revision: str | None, key: str, digest: Callable[[Path], str]) -> ModelInfo:
    folder, commit = _locate(name, revision, key)
    identity = commit or digest(folder)
    if (folder / "adapter_config.json").exists():
        adapter = files.read_json(folder / "adapter_config.json")
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"{key}: the adapter in {name} names no base_model_name_or_path. Add it.")
        where = f"the base model of {name}"
        base = _find(adapter["base_model_name_or_path"], adapter.get("revision"), where, digest)
        if commit:
            download(name, commit)
        return dataclasses.replace(
            base,
            name=name,
            identity=f"{identity}+{base.identity}",
            adapter=str(folder),
            has_tokenizer=(folder / "tokenizer_config.json").exists(),
            revision=commit,
        )
    config = files.read_json(folder / "config.json")
    generation = folder / "generation_config.json"
    text = config.get("text_config") or {}
    stated = [files.read_json(generation) if generation.exists() else {}, config, text]
    ends = next((part["eos_token_id"] for part in stated if part.get("eos_token_id") is not None), None)
    ends = [ends] if isinstance(ends, int) else ends or []
    context, family, classes = families.context(config), families.family(config), families.classes(config)
    start = config.get("decoder_start_token_id")
    place = (name, identity, name, commit, None, True)
    quantization = config.get("quantization_config") or text.get("quantization_config")
    layout = (families.width(config), config.get("model_type"), bool(text), quantization)
    return ModelInfo(*place, context, ends, commit, family, classes, start, *layout)


def _locate(name: str, revision: str | None, key: str) -> tuple[Path, str | None]:
    """A folder with the model's config, and for a hub model its commit."""
    configs = ("config.json", "adapter_config.json")
    if os.path.isdir(name):
        if not any(Path(name, config).exists() for config in configs):
            raise UserError(f"{key}: {name} has no config.json. Give the folder of a model, adapter or run.")
        return Path(name), None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}: there is no folder {name}. Give a folder or a hub id.")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    problems = []
    for config in configs:
        try:
            snapshot = Path(hf_hub_download(name, config, revision=revision)).parent
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(name, "generation_config.json", revision=snapshot.name)
            return snapshot, snapshot.name
        except Exception as error:  # The hub's errors share no base: HTTP, transport, validation, cache.
            problems.append(str(error).strip().partition("\n")[0])
    raise UserError(f"{key}: '{name}' is no folder, and could not be read from the hub ({problems[0]}).")


def changes_base(adapter: str) -> bool:
    """Whether loading the adapter takes a part of the base's weights into it, as PiSSA does."""
    start = files.read_json(Path(adapter, "adapter_config.json")).get("init_lora_weights", True)
    return start not in (True, False, "gaussian", "eva", "orthogonal")


def model_files(folder: Path) -> list[Path]:
    """What it takes to load the model in `folder`."""
    paths = sorted(path for path in folder.iterdir() if path.is_file())
    skipped = _skipped([path.name for path in paths])
    return [path for path in paths if not any(map(path.match, skipped))]


def _skipped(names: list[str]) -> list[str]:
    return [*_NOT_NEEDED, "*.bin"] if any(name.endswith(".safetensors") for name in names) else _NOT_NEEDED


def _digest(folder: Path) -> str:
    # By content, so that a folder that was copied or moved is still the same model.
    digest = xxhash.xxh3_128()
    for path in model_files(folder):
        digest.update(f"{path.name}\0{path.stat().st_size}\0".encode())
        with path.open("rb") as file:
            files.hash_stream(file, digest)
    return digest.hexdigest()


def download(name: str, commit: str | None) -> Path:
    """A folder that holds all of the model's files."""
    if commit is None:
        return Path(name)
    from huggingface_hub import snapshot_download

    def fetch(*skipped: str) -> Path:
        return Path(snapshot_download(name, revision=commit, ignore_patterns=["*/*", *_NOT_NEEDED, *skipped]))

    folder = fetch("*.bin")
    return folder if any(folder.glob("*.safetensors")) else fetch()
