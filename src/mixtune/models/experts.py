"""The sizes of a mixture of experts, which each architecture names in its own way."""

from collections.abc import Iterable
from typing import Any

from mixtune.models import load

COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
PER_TOKEN = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk")


def per_token(model: Any) -> int | None:
    """The number of experts per token, if the model has experts."""
    layers = load.layers(model)
    if not any("expert" in name for layer in layers for name, _ in layer.named_parameters()):
        return None
    modules = [module for layer in layers for module in layer.modules()]
    return number([*modules, model.config.get_text_config()], PER_TOKEN)


def number(holders: list[Any], names: Iterable[str]) -> int | None:
    values = (attribute(holder, name) for holder in holders for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except RuntimeError:  # A config whose layers differ in this raises, as Gemma 4's does for head_dim.
        layers = getattr(holder, "per_layer_config", ())
        return max((getattr(layer, name) for layer in layers), default=None)
