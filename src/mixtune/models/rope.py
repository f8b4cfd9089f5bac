"""Rotary embeddings whose frequencies depend on how long the input is."""

from typing import Any


def rope_switch(config: Any) -> int | None:
    """The length beyond which the frequencies follow the longest sequence in the batch, as in LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [params for params in rope.values() if isinstance(params, dict)]
    lengths = [
        params.get("original_max_position_embeddings") or config.max_position_embeddings
        for params in per_layer_type or [rope]
        if params.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)
