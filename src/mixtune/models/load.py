"""Build the model: lazy weights on rank 0, and only their shapes on the other ranks."""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import AutoConfig, GenerationConfig
from transformers.initialization import no_init_weights

from mixtune import files
from mixtune.config.objective import ModelClass, ObjectiveConfig
from mixtune.config.schema import Config
from mixtune.config.training import Adapter, Model
from mixtune.data import labels
from mixtune.data.form import Frame
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import UserError, first_line
from mixtune.models import adapters, classifier, families, hub_kernels, lazy, stored, wrappers
from mixtune.models import locate as models
from mixtune.models.selftest import SelfTest
from mixtune.models.vocabulary import changed_ids, start_added_tokens

_AUTO_CLASSES = {
    ModelClass.ENCODER: "AutoModelForMaskedLM",
    ModelClass.ENCODER_DECODER: "AutoModelForSeq2SeqLM",
    ModelClass.CLASSIFIER: "AutoModelForSequenceClassification",
}
_PEFT_TASKS = {
    ModelClass.DECODER: "CAUSAL_LM",
    ModelClass.ENCODER_DECODER: "SEQ_2_SEQ_LM",
    ModelClass.CLASSIFIER: "SEQ_CLS",
}


@dataclass(frozen=True)
class Spec:
    """All that decides which model is built. The same spec gives the same weights."""

    model: Model
    adapter: Adapter
    seed: int  # Of new weights.
    seq_len: int  # A model with fewer positions is refused.
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig.of)
    heads: tuple[labels.Head, ...] = ()

    @staticmethod
    def of(config: Config, sources: Mapping[str, PreparedSource] | None = None) -> "Spec":
        """A classifier's heads follow from the `sources`."""
        heads = labels.heads(config.objective.examples, config.mixture, sources) if sources else ()
        return Spec(config.model, config.adapter, config.seed, config.train.seq_len, config.objective, heads)

    def of_export(self, folder: Path) -> "Spec":
        """For loading what was written of this model, with any adapter merged in."""
        code = dataclasses.replace(self.model.tokenizer, name=None)
        model = Model(str(folder), trust_remote_code=self.model.trust_remote_code, tokenizer=code)
        return Spec(model, Adapter(), self.seed, self.seq_len, self.objective)

    def auto_class(self, architecture: Any) -> Any:
        if name := _AUTO_CLASSES.get(self.objective.model):
            return getattr(transformers, name)
        return wrappers.generating_class(architecture)

    @property
    def peft_task(self) -> str | None:
        return _PEFT_TASKS.get(self.objective.model)


@dataclass(frozen=True)
class Embeddings:
    """What only loading the weights and the tokenizer tells about a model's shape."""

    rows: int
    tied: bool
    new_ids: list[int]  # The tokens that the base model does not know.
    frame: Frame = field(default_factory=Frame)


def locate(model: Model) -> models.ModelInfo:
    return models.locate(model.name, model.revision, "model.name")


@contextmanager
def _loading(spec: Spec) -> Iterator[dict[str, Any]]:
    """The arguments of `from_pretrained` for the model or, if it is an adapter, for its base."""
    model = spec.model
    hub_kernels.allow(model.trust_remote_code)
    info = locate(model)
    info.check_suits(spec.objective)
    try:
        yield {
            "pretrained_model_name_or_path": info.weights,
            "revision": info.commit,
            "trust_remote_code": model.trust_remote_code,
        }
    except UserError:
        raise
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        reason = first_line(error)
        needs_trust = "trust_remote_code" in str(error)
        hint = " Set model.trust_remote_code=true if you trust it." if needs_trust else ""
        wanted = spec.objective.model.value
        raise UserError(f"model.name: cannot load '{model.name}' as {wanted}: {reason}{hint}") from None


def load_architecture(spec: Spec) -> Any:
    """The model's transformers config."""
    with _loading(spec) as options:
        architecture = AutoConfig.from_pretrained(**options)
    for name, value in hub_kernels.OWN_IMPLEMENTATIONS.items():
        setattr(architecture, f"_{name}", value)
    for part in (architecture, architecture.get_text_config()):
        vars(part).pop("quantization_config", None)  # `stored` dequantises the matrices.
    limit = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    info = locate(spec.model)
    info.check_length(spec.seq_len, info.context if info.family == families.ENCODER else limit)
    return architecture


def _from_config(spec: Spec, rows: int, tied: bool | None = None) -> Any:
    architecture = load_architecture(spec)
    text = architecture.get_text_config()
    text.vocab_size = max(text.vocab_size, rows)
    if tied is False and not architecture.is_encoder_decoder:
        adapters.set_tied(architecture, False)
    if spec.heads:
        classifier.name_columns(architecture, classifier.column_names(spec.heads))
    torch.manual_seed(spec.seed)
    with _loading(spec):
        model = spec.auto_class(architecture).from_config(
            architecture, dtype=torch.float32, trust_remote_code=spec.model.trust_remote_code
        )
    hub_kernels.keep_soft_cap(model)
    wrappers.freeze_towers(model)
    return model


def build(spec: Spec, vocab_size: int, empty_init: bool = False, tied: bool | None = None) -> Any:
    """The model on the CPU in fp32, before any LoRA and without towers. Its matrices are lazy; see `load`.

    With `empty_init` the weights are allocated but never touched, so they take no real memory; under
    `torch.device("meta")` they are not even allocated. Such a model cannot see whether the checkpoint's head
    is `tied`, so it may be told.
    """
    if not empty_init:
        return _for_training(load(spec, vocab_size)[0])
    transformers.logging.disable_progress_bar()
    with no_init_weights():
        model = _from_config(spec, vocab_size, tied)
    model.tie_weights()
    if tied is False and model.config.is_encoder_decoder:  # Its encoder and decoder still share theirs.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        adapters.note_untied(model)
    return _for_training(model)


def _for_training(model: Any) -> Any:
    """Turn the architecture's frozen parameters into buffers, which backends neither shard nor cast."""
    in_towers = {part for tower in wrappers.towers(model).values() for part in tower.modules()}
    for module in (part for part in model.modules() if part not in in_towers):
        for name, value in list(module.named_parameters(recurse=False)):
            if not value.requires_grad:
                delattr(module, name)
                module.register_buffer(name, lazy.read(value))
    return wrappers.drop_towers(model)


def load(spec: Spec, vocab_size: int) -> tuple[Any, bool]:
    """The model with its weights, and whether its checkpoint held all of its layers.

    Matrices that lie in safetensors files are lazy. For full tuning, an adapter in `model.name` is merged in.
    """
    transformers.logging.disable_progress_bar()
    if spec.model.init == "random":
        return _from_config(spec, vocab_size), False
    architecture, info = load_architecture(spec), locate(spec.model)
    adapter = info.adapter
    new_head = bool(spec.heads) and info.classes != classifier.column_names(spec.heads)
    if adapter:
        _check_adapter(spec, adapter, new_head and spec.adapter.kind == "lora")
    with _loading(spec) as options:
        with torch.device("meta"):
            skeleton = spec.auto_class(architecture).from_config(
                copy.deepcopy(architecture), trust_remote_code=spec.model.trust_remote_code
            )
        model, report = _pretrained(spec, architecture, skeleton, info, options)
        _refuse_missing(spec, model, report["missing_keys"])
        adapters.note_untied(model)
        if adapter and spec.adapter.kind != "lora":
            model = merged(with_adapter(model, spec, adapter))
        elif adapter:
            vocab_size = max(vocab_size, adapters.rows_needed(model, adapter))
        if len(model.get_input_embeddings().weight) < vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
    start_added_tokens(model, spec.model)
    if new_head:
        classifier.fit(model, spec.heads, info.classes)
    hub_kernels.keep_soft_cap(model)
    # Loading forgets which parameters are frozen, such as a router's bias, which gets no gradient.
    fixed = {name for name, value in skeleton.named_parameters() if not value.requires_grad}
    for name, value in model.named_parameters():
        value.requires_grad_(name not in fixed)
    wrappers.freeze_towers(model)
    return model, not (report["missing_keys"] or new_head)


def _refuse_missing(spec: Spec, model: Any, missing: Collection[str]) -> None:
    """A head may be new, but transformers would also initialise a missing layer randomly."""
    needed = {value for layer in layers(model) for value in layer.parameters()}
    if lacking := [name for name, value in model.named_parameters() if name in missing and value in needed]:
        raise UserError(
            f"model.name: {spec.model.name} lacks {len(lacking)} of the weights of a {type(model).__name__}, "
            f"such as {lacking[0]}. Its files are incomplete, or do not suit its config.json."
        )


def with_adapter(model: Any, spec: Spec, folder: str, dropout: float | None = None) -> Any:
    """As `adapters.load`, on a model with lazy matrices, which must then pass the adapter's self-test."""
    if models.changes_base(folder):  # peft assigns parts of them to its own parameters.
        lazy.settle(model)
    wrapper = adapters.load(model, folder, dropout)
    is_as_saved = not spec.model.quantize and spec.objective.model is locate(spec.model).model_class
    if is_as_saved and (test := SelfTest.read(folder)):
        test.check_model(model)
    return wrapper


def _pretrained(
    spec: Spec, architecture: Any, skeleton: Any, info: models.ModelInfo, where: dict[str, Any]
) -> Any:
    options = {
        "dtype": torch.float32,
        "use_kernels": False,
        "weights_only": True,
        "output_loading_info": True,
    }
    # These have their own loading code.
    is_custom = hasattr(architecture, "transformers_weights")
    is_custom = is_custom or (spec.model.trust_remote_code and hasattr(architecture, "auto_map"))
    if is_custom or (state := stored.tensors(info.weights, info.commit, info.quantization)) is None:
        if info.quantization:
            raise UserError(
                f"model.name: the quantised weights of {info.weights} cannot be read. Name its original."
            )
        torch.manual_seed(spec.seed)
        return spec.auto_class(architecture).from_pretrained(config=architecture, **where, **options)
    torch.manual_seed(spec.seed)
    model, report = stored.model(skeleton, state, **options)
    if model.can_generate():
        with suppress(OSError):  # Many models have none.
            model.generation_config = GenerationConfig.from_pretrained(info.weights, revision=info.commit)
    return model, report


def merged(wrapper: Any) -> Any:
    """The plain model of peft's `wrapper`. Each matrix is merged only when it is read."""
    for value in wrapper.parameters():
        lazy.assign(value, lazy.defer(value))
    model = adapters.merge(wrapper)
    stored.read_vectors(model)
    return model


def _check_adapter(spec: Spec, folder: str, lacks_classes: bool) -> None:
    task = files.read_json(Path(folder, "adapter_config.json")).get("task_type")
    if lacks_classes or task not in (spec.peft_task, None):
        raise UserError(
            f"model.name: the adapter {spec.model.name} was made for "
            f"{'other classes' if task == spec.peft_task else f'another task ({task})'}. Set model.name to "
            "the merged model, which a run keeps in model/."
        )


def embeddings_of(model: Any, spec: Spec, tokenizer: Tokenizer) -> Embeddings:
    """Of a model from `build`."""
    weight, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    known = load_architecture(spec).get_text_config().vocab_size
    if adapter := locate(spec.model).adapter:
        known = max(known, adapters.rows_needed(model, adapter))
    new_ids = sorted({*changed_ids(spec.model, tokenizer), *range(known, tokenizer.vocab_size)})
    frame = tokenizer.form(spec.objective.examples).frame
    return Embeddings(len(weight), head is None or head.weight is weight, new_ids, frame)


def cast_frozen(model: Any, dtype: torch.dtype, empty_init: bool) -> None:
    """Frozen weights need no fp32 copy."""
    for value in model.parameters():
        if not value.requires_grad and value.is_floating_point():
            cast(value, dtype, empty_init)


def cast(value: torch.Tensor, dtype: torch.dtype, empty_init: bool) -> None:
    # A cast would touch uninitialized weights, and so take real memory.
    value.data = torch.empty_like(value, dtype=dtype) if empty_init else value.data.to(dtype)


def layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks that text passes through, which are what is sharded and compiled."""
    # accelerate reads the same private list, which has no public form.
    # BERT's names its embeddings too, which may share their matrix with the head.
    names = [name for name in model._no_split_modules or () if not name.endswith("Embeddings")]
    modules = list((model.get_decoder() if wrappers.is_wrapper(model.config) else model).modules())
    # FSDP gives each a subclass of another name.
    named = [module for module in modules if any(kind.__name__ in names for kind in type(module).__mro__)]
    lists = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    return named or list(max(lists, key=len, default=()))


def compile_layers(model: Any, **options: Any) -> None:
    """Compile each layer's children. Layers share compilations, and a checkpointed layer cannot compile."""
    for layer in layers(model):
        for part in layer.children():
            part.compile(dynamic=True, **options)


def enable_activation_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
    # transformers 5.17 has only the second name, which later versions deprecate.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
