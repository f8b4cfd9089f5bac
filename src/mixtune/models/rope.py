"""Rotary embeddings whose frequencies depend on how long the input is."""

from typing import Any


def rope_switch(config: Any) -> int | None:
    """The length beyond which the frequencies follow the longest sequence in the batch, as in LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    per_kind_of_layer = [each for each in rope.values() if isinstance(each, dict)]
    lengths = [
        each.get("original_max_position_embeddings") or config.max_position_embeddings
        for each in per_kind_of_layer or [rope]
        if each.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)
