"""Write model/, and adapter/ under LoRA, so that every loader gets the model that was trained."""

import contextlib
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from mixtune import console, files
from mixtune.config.training import Model
from mixtune.data.chat.jinja import PLAIN_TEMPLATE
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.description import source_of
from mixtune.errors import JobFailed, first_line
from mixtune.export import check, heads, portable, weights
from mixtune.models import classifier, lazy, load, lora, quantize, stored, tensor_files, wrappers
from mixtune.models.head import plain_layer
from mixtune.models.locate import ModelInfo
from mixtune.models.selftest import SelfTest, logits_of
from mixtune.runs import base
from mixtune.runs.folder import RunFolder

# What other tools read from a model's folder, and transformers does not write.
_TOKENIZER_FILES = ("tokenizer.model",)
PROCESSOR_FILES = tuple(
    f"{name}_config.json" for name in ("preprocessor", "processor", "video_preprocessor", "audio_tokenizer")
)


@dataclass
class Trained:
    """The state that the ranks pass to the export."""

    embeddings: load.Embeddings
    parameters: dict[str, torch.Tensor]  # Every trainable tensor, whole and in fp32. It may be lazy.
    buffers: dict[str, torch.Tensor]
    device: torch.device = torch.device("cpu")  # Where the base was quantised, which can affect rounding.


def buffers_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: buffer.cpu() for name, buffer in model.named_buffers(remove_duplicate=False)}


def export(
    spec: load.Spec,
    folder: RunFolder,
    tokenizer: Tokenizer,
    trained: Trained,
    cache_dir: str,
    preview: Path | None = None,
) -> None:
    """With `preview`, write only the model, to that path, and leave the run's folder unchanged."""
    if spec.adapter.kind == "lora":
        model = _export_adapter(spec, folder, tokenizer, trained, cache_dir, writes=not preview)
    else:
        model = _tuned_in_full(spec, folder, trained, cache_dir)
    _set_padding(spec, model, trained.embeddings)
    generation = None
    if model.can_generate():
        generation = generation_config(spec.model, model, tokenizer, trained.embeddings.new_ids)
    ids, has_several_heads = check.sample_ids(tokenizer, spec), len(spec.heads) > 1
    # Last, because model/ is the sign that training is finished.
    with writing(preview or folder.model) as scratch:
        apart = heads.weights_of(model) if has_several_heads else ()
        save_model(model, generation, scratch, load.locate(spec.model), without=apart)
        _save_preprocessing(spec, tokenizer, scratch)
        if has_several_heads:
            heads.save(model, spec.heads, scratch, ids)
        elif not preview:  # A preview is loaded at once, by the same libraries.
            SelfTest.of(ids, logits_of(model, ids)).write(scratch)
    if preview:
        return
    if has_several_heads:
        console.notice(
            f"model/ has the head '{spec.heads[0].name}'. Each head is a model in {folder.model / 'heads'}."
        )
    _check_tokenizer(spec.model, tokenizer, folder.model)


def _tuned_in_full(spec: load.Spec, folder: RunFolder, trained: Trained, cache_dir: str) -> Any:
    embeddings = trained.embeddings
    if wrappers.is_wrapper(load.load_architecture(spec)):
        model = load.load(spec, embeddings.rows)[0]  # For its towers.
    else:
        model = load.build(spec, embeddings.rows, empty_init=True, tied=embeddings.tied)
    base.check(spec.model, cache_dir, folder)
    _fill(model, trained, lazy.defer)
    stored.read_vectors(model)
    return model


def _export_adapter(
    spec: load.Spec, folder: RunFolder, tokenizer: Tokenizer, trained: Trained, cache_dir: str, writes: bool
) -> Any:
    """Write adapter/ if it `writes`, and return the merged model."""
    model, is_stored = load.load(spec, tokenizer.vocab_size)
    # The frozen weights were just read a second time.
    base.check(spec.model, cache_dir, folder)
    info = load.locate(spec.model)
    name, commit = info.weights, info.commit
    if writes and not is_stored:
        name, commit = str(folder.path / "base"), None
        console.notice(f"the adapter's base has new random weights, so it is saved too: {name}")
        with writing(Path(name)) as scratch:
            _set_padding(spec, model, trained.embeddings)
            save_model(model, model.generation_config if model.can_generate() else None, scratch, info)
    if kind := spec.model.quantize:  # model/ must compute with the quantised weights that training used.
        for path in quantize.choose(model, load.layers(model), kind):
            quantize.mark(model.get_submodule(path), kind, trained.device, rounds=True)
    wrapper = lora.add(model, spec, trained.embeddings.new_ids)
    _fill(model, trained, lazy.read)
    if not writes:
        return load.merged(wrapper)
    settings = wrapper.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = name, commit
    # Trainable token rows overwrite what a loader initialises, but LoRA and a bias are added to it.
    grown = trained.embeddings.rows > load.load_architecture(spec).get_text_config().vocab_size
    grown = grown or bool(spec.model.add_tokens)  # These may have taken spare rows.
    has_bias = getattr(plain_layer(model.get_output_embeddings()), "bias", None) is not None
    saves_embeddings = is_stored and grown and (has_bias or not settings.trainable_token_indices)
    with writing(folder.adapter) as scratch:
        for end in (model.get_input_embeddings(), model.get_output_embeddings()) if saves_embeddings else ():
            if end is not None:
                lazy.settle(end)
        wrapper.save_pretrained(scratch, save_embedding_layers=saves_embeddings)
        (scratch / "README.md").unlink(missing_ok=True)  # An empty model card.
        _save_preprocessing(spec, tokenizer, scratch)
        ids = check.sample_ids(tokenizer, spec)
        # A loader applies even a QLoRA adapter to the base as it is stored, so test it that way.
        tested = load.load(spec.of_export(scratch), 0)[0] if spec.model.quantize else model
        SelfTest.of(ids, logits_of(tested, ids)).write(scratch)
    return load.merged(wrapper)


def _fill(model: Any, trained: Trained, read: Callable[[torch.Tensor], torch.Tensor]) -> None:
    params, given = dict(model.named_parameters()), trained.parameters
    # The second release trained some wrappers as their language model alone, and others with their towers.
    sources = {
        name: name if name in given else wrappers.text_only_name(name)
        for name, value in params.items()
        if value.requires_grad
    }
    idle = tuple(f"{name}." for name in wrappers.towers(model))
    spare = given.keys() - sources.values() - model.state_dict().keys()
    spare = {name for name in spare if not name.startswith(idle) and ".dt_proj.lora_" not in name}
    if mismatched := spare | (set(sources.values()) - given.keys()):
        raise JobFailed(
            f"cannot export {', '.join(sorted(mismatched)[:5])}: the model's config and its weights disagree."
        )
    for name, source in sources.items():
        lazy.assign(params[name], read(tensor_files.finite(given[source], "after the last step")))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if not name.startswith(idle):
            buffer.data = trained.buffers[name].to(buffer.dtype)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        with files.atomic(path) as scratch:
            yield scratch
            if scratch.is_dir():
                files.follow_umask(scratch)
    except (OSError, safetensors.SafetensorError) as error:
        raise JobFailed(f"cannot write {path}: {error}. The checkpoints are untouched.") from None


def _set_padding(spec: load.Spec, model: Any, embeddings: load.Embeddings) -> None:
    """A decoder that classifies finds each text's last token by this id."""
    if spec.heads and classifier.is_decoder(model):
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = embeddings.frame.pad


def cast(model: Any, dtype: torch.dtype) -> None:
    keep_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, value in model.named_parameters():
        if not any(part in name for part in keep_fp32):
            value.data = value.data.to(dtype)
    for part in filter(None, (getattr(model.config, name, None) for name in model.config.sub_configs)):
        part.dtype = dtype


def save_model(
    model: Any, generation: Any, folder: Path, like: ModelInfo, without: Collection[str] = ()
) -> None:
    """Its tensors are named as those of the checkpoint `like`."""
    # transformers loads settings that it then refuses to save, such as a temperature without sampling.
    model.generation_config = generation and GenerationConfig()
    portable.name_as(model, stored.names(like.weights, like.commit))
    weights.save(model, folder, without)
    model.generation_config = generation
    if generation:
        generation.to_json_file(folder / "generation_config.json")
    portable.rewrite_config(folder, model.config)


def _save_preprocessing(spec: load.Spec, tokenizer: Tokenizer, folder: Path) -> None:
    settings, info, stock = spec.model, load.locate(spec.model), tokenizer.hf
    if stock is not None and not spec.objective.examples.has_chat_template:
        if str(stock.chat_template).endswith(PLAIN_TEMPLATE):  # The model was not trained with it.
            stock.chat_template = None
        stock.pad_token = stock.pad_token or stock.eos_token
    tokenizer.save(folder)
    if tokenizer.hf is not None:
        portable.rewrite_tokenizer(folder, tokenizer.hf)
        if not settings.tokenizer._target_:
            copy(_TOKENIZER_FILES, *source_of(settings), folder)
    copy(PROCESSOR_FILES, info.weights, info.commit, folder)


def copy(names: tuple[str, ...], source: str, revision: str | None, folder: Path) -> None:
    for name in names:
        try:
            path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            console.notice(f"{name} is not exported, if {source} has one: {first_line(error)}")
            continue
        if path:
            shutil.copyfile(path, folder / name)


def generation_config(settings: Model, model: Any, tokenizer: Tokenizer, new_ids: list[int]) -> Any:
    """The base's, which also stops where training taught the model to."""
    info, generation = load.locate(settings), model.generation_config
    with contextlib.suppress(OSError):  # Many models have none.
        generation = GenerationConfig.from_pretrained(info.weights, revision=info.commit)

    def means_the_same(id: int) -> bool:
        return tokenizer.hf is not None and id < tokenizer.vocab_size and id not in new_ids

    stops = list(dict.fromkeys([*filter(means_the_same, info.end_ids), *tokenizer.stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    if settings.tokenizer.name or settings.tokenizer._target_:
        model.config.get_text_config().eos_token_id = tokenizer.eos_id
    if tokenizer.language_id is not None:
        generation.forced_bos_token_id = tokenizer.language_id
    generation._from_model_config = False  # Otherwise a loader would derive it from config.json again.
    return generation


def _check_tokenizer(settings: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """Warn if AutoTokenizer, as for a few model types, replaces the saved rules with that type's own."""
    if tokenizer.hf is None:
        return
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    text = "It's 2024:  cafe\u0301, CAN'T\n\n\t(naïve) 日本語"
    if type(loaded) is not type(tokenizer.hf) and loaded.encode(text) != tokenizer.hf.encode(text):
        console.notice(
            f"for this type of model, AutoTokenizer splits text as {type(loaded).__name__} does, and not as "
            f"in training. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained('{folder}')."
        )
