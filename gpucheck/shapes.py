"""The shapes of published models, and generated data."""

import random
from typing import Any

Example = dict[str, list[int]]


def _model(
    kind: str, layers: int, width: int, mlp: int, heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    return {"model_type": kind, "max_position_embeddings": 8192, **sizes, **attention, **more}


MODELS = {
    "Qwen3-0.6B": _model("qwen3", 28, 1024, 3072, (16, 8, 128), vocab_size=151936, tie_word_embeddings=True),
    "Qwen3-1.7B": _model("qwen3", 28, 2048, 6144, (16, 8, 128), vocab_size=151936, tie_word_embeddings=True),
    "Qwen3-30B-A3B": _model("qwen3_moe", 48, 2048, 6144, (32, 4, 128), vocab_size=151936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Llama-3.2-1B": _model("llama", 16, 2048, 8192, (32, 8, 64), vocab_size=128256, tie_word_embeddings=True),
    "Llama-3-8B": _model("llama", 32, 4096, 14336, (32, 8, 128), vocab_size=128256),
    "Gemma-3-270M": _model("gemma3_text", 18, 640, 2048, (4, 1, 256), vocab_size=262144, sliding_window=512),
    "Gemma-2-2B": _model("gemma2", 26, 2304, 9216, (8, 4, 256), vocab_size=256000, sliding_window=4096),
    "BERT-base": _model("bert", 12, 768, 3072, (12, 12, 64), vocab_size=30522)
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "T5-base": {"model_type": "t5", "vocab_size": 32128, "dropout_rate": 0.0, "decoder_start_token_id": 1}
    | {"d_model": 768, "d_ff": 3072, "d_kv": 64, "num_heads": 12, "num_layers": 12},
}
_TOY = {
    **{"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 512},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 16},
    **{"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    **{"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 2},
}
END, FIRST_WORD = 1, 2  # The ids below the first word are the tokenizer's special tokens.
IGNORED = -100
CLASSES = ("bad", "good")


def toy(architecture: dict[str, Any]) -> dict[str, Any]:
    return {name: _TOY.get(name, value) for name, value in architecture.items()}


def words(draw: random.Random, count: int, architecture: dict[str, Any]) -> list[int]:
    return draw.choices(range(FIRST_WORD, architecture["vocab_size"]), k=count)


def _example(ids: list[int], prompt: int) -> Example:
    return {"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]}


def pairs(rows: int, length: int, architecture: dict[str, Any]) -> list[Example]:
    """Two examples fill each row exactly, so that a step of `rows` rows trains on all of them.

    Every other row's examples start with one prefix, as under a system prompt.
    """
    draw, examples = random.Random(0), []
    prefix = words(draw, length // 8, architecture)
    for row, short in enumerate(draw.sample(range(length // 4, length // 2), rows)):
        for size in (length - short, short):
            start = prefix * (row % 2)
            ids = start + words(draw, size - len(start), architecture)
            examples.append(_example(ids, len(start) + draw.randint(1, length // 16)))
    return examples


def joined(examples: list[Example]) -> list[Example]:
    """The rows of `pairs` as single examples, in which the second sees the first."""
    rows = zip(examples[::2], examples[1::2], strict=True)
    return [{name: first[name] + second[name] for name in first} for first, second in rows]


def chats(tokens: int, length: int, architecture: dict[str, Any]) -> list[Example]:
    """Uneven examples, most of them far shorter than a row. The first third of each is a prompt."""
    draw, examples = random.Random(0), []
    while tokens > 0:
        size = min(length, 4 + int(length / 6 * draw.lognormvariate(0, 0.8)))
        examples.append(_example(words(draw, size, architecture), size // 3))
        tokens -= size
    return examples


def documents(tokens: int, length: int, architecture: dict[str, Any]) -> list[Example]:
    """Examples that each fill a row."""
    draw = random.Random(0)
    return [_example(words(draw, length, architecture), 1) for _ in range(tokens // length)]
