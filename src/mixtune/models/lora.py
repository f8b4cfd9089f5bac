"""LoRA: which weights it adapts, and continuing an adapter that was trained before."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from mixtune.config.training import Adapter
from mixtune.errors import UserError
from mixtune.models import adapters, load, locate, wrappers

_ALL = "all-linear"
# transformers stacks a layer's experts into two tensors. Checkpoints and recipes name them one by one.
_STACKED: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}
# peft refuses to adapt the `out_proj` of these.
_LIKE_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def add(model: Any, spec: load.Spec, new_ids: Sequence[int] = (), empty_init: bool = False) -> Any:
    """Add LoRA to `model` in place and freeze the rest. Returns peft's wrapper around it.

    The embeddings of `new_ids`, the tokens that the base model does not know, are trained too.
    """
    import peft

    earlier = load.locate(spec.model).adapter if spec.model.init == "pretrained" else None
    torch.manual_seed(spec.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `adapters.merge` handles that.
        warnings.filterwarnings("ignore", ".*no modules were excluded")  # The towers may be gone already.
        try:
            if earlier:
                wrapper = _continued(model, spec, earlier, new_ids, empty_init)
            else:
                wrapper = peft.get_peft_model(model, _settings(model, spec, list(new_ids)))
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"adapter: peft cannot adapt this model so: {error}") from None
    wrappers.freeze_towers(model)
    for mixer in model.modules():
        is_mamba = hasattr(mixer, "A_log") and hasattr(mixer, "D")
        if is_mamba and hasattr(getattr(mixer, "out_proj", None), "lora_A"):
            mixer.register_forward_pre_hook(_call_out_proj)
    return wrapper


def _call_out_proj(mixer: Any, inputs: Any) -> None:
    """In training mode Mamba's fused kernel takes the bare matrix, so its adapter would never be trained."""
    mixer.training = False


def _unadaptable(model: Any) -> list[str]:
    """The linear layers that an adapter cannot add to."""
    # Mamba never calls its dt_proj, and takes the bare matrix. Some routers return the chosen experts too.
    ends = (".dt_proj", ".out_proj") if model.config.model_type in _LIKE_MAMBA else ".dt_proj"
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (name.endswith(ends) or "Router" in type(module).__name__)
    ]


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _leaves(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _experts(model: Any) -> list[str]:
    return [name for name, value in model.named_parameters() if value.ndim == 3 and "expert" in name]


def _stacked_name(target: str) -> str:
    path, dot, leaf = target.rpartition(".")
    stacked = (name for name, groups in _STACKED.items() if any(leaf in group for group in groups))
    return path + dot + next(stacked, leaf)


def _settings(model: Any, spec: load.Spec, new_ids: list[int]) -> Any:
    import peft

    adapter = spec.adapter
    # A classifier's head is trained whole.
    trunk = set((model.base_model if spec.heads else model).modules())
    trunk -= {module for tower in wrappers.towers(model).values() for module in tower.modules()}
    excluded = _unadaptable(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
        and module in trunk
        and name not in excluded
    }
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [name for name, module in layers.items() if module is embedding or module is head]
    targets = [target for target in adapter.targets if target != _ALL]
    stacks = _expert_targets(targets, list(layers), _experts(model))
    if targets and _ALL in adapter.targets:  # peft takes the shorthand only on its own.
        linear = [name for name in layers if not isinstance(layers[name], torch.nn.Embedding)]
        targets += [name for name in linear if name not in ends]
        stacks = _leaves(_experts(model))
    if stacks and adapter.dropout:
        raise UserError("adapter.dropout cannot be applied to experts. Set it to 0, or leave them out.")
    tokens = None
    if new_ids and any(_matches(end, target) for end in ends for target in targets):
        targets += ends  # peft gives a layer LoRA or trainable rows, and either one trains the new rows.
    elif new_ids:
        tokens = dict.fromkeys(ends[:1] if head is None or head.weight is embedding.weight else ends, new_ids)
    return peft.LoraConfig(
        task_type=spec.peft_task,
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=adapter.dora,
        use_rslora=adapter.rslora,
        target_modules=targets or _ALL,
        exclude_modules=adapters.beside_text(model, excluded),
        target_parameters=stacks or None,
        trainable_token_indices=tokens,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )


def _expert_targets(targets: list[str], layers: list[str], experts: list[str]) -> list[str]:
    """The stacks of experts that `targets` name. A target that names nothing is refused."""
    stacks = []
    for target in targets:
        if any(_matches(name, _stacked_name(target)) for name in experts):
            stacks.append(_stacked_name(target))
            for group in _STACKED["gate_up_proj"]:
                if _leaves([target])[0] in group and not set(group) <= set(_leaves(targets)):
                    raise UserError(
                        f"adapter.targets: the experts hold {' and '.join(group)} in one matrix. Name both."
                    )
        elif not any(_matches(name, target) for name in layers):
            known = ", ".join(_leaves([*layers, *experts]))
            raise UserError(f"adapter.targets: the model has no module '{target}'. It has: {known}.")
    return sorted(set(stacks))


def _continued(model: Any, spec: load.Spec, folder: str, new_ids: Sequence[int], empty_init: bool) -> Any:
    import peft

    settings, asked, default = peft.PeftConfig.from_pretrained(folder), spec.adapter, Adapter()
    if not isinstance(settings, peft.LoraConfig):
        raise UserError(f"model.name: {spec.model.name} is not a LoRA adapter. Merge it into its base.")
    adapted = [*(settings.target_modules or ()), *(settings.target_parameters or ())]
    differences = [
        f"its {name} is {stored:g}, not adapter.{name}={getattr(asked, name):g}"
        for name, stored in (("rank", settings.r), ("alpha", settings.lora_alpha))
        if getattr(asked, name) not in (stored, getattr(default, name))
    ]
    differences += [
        f"it does not adapt {target}"
        for target in asked.targets
        if target != _ALL and not {*_leaves([target, _stacked_name(target)])} & {*_leaves(adapted)}
    ]
    differences += [
        f"it was not made with adapter.{name}=true"
        for name in ("dora", "rslora")
        if getattr(asked, name) and not getattr(settings, f"use_{name}")
    ]
    if new_ids:
        differences.append(f"it lacks {len(new_ids)} of the tokenizer's tokens")
    if differences:
        raise UserError(
            f"the adapter {spec.model.name} cannot be continued: {'; '.join(differences)}. To train a new "
            "adapter on top of it, set model.name to the merged model, which a run keeps in model/."
        )
    if spec.model.quantize and locate.changes_base(folder):
        raise UserError(
            f"model.quantize: the adapter {spec.model.name} changes its base's weights, as PiSSA does. "
            "Merge it with task=export, and set model.name to the result."
        )
    if empty_init:
        return adapters.load(model, folder, asked.dropout, read=False)
    return load.with_adapter(model, spec, folder, asked.dropout)


def describe(wrapper: Any) -> str:
    settings = wrapper.peft_config["default"]
    names = sorted(_leaves([*settings.target_modules, *(settings.target_parameters or ())]))
    kind = ("rs" if settings.use_rslora else "") + ("DoRA" if settings.use_dora else "LoRA")
    return f"{kind} of rank {settings.r} and alpha {settings.lora_alpha:g} on {', '.join(names)}"
