"""Attention in bf16 on a CPU, as plain matrix products over tiles of queries.

SDPA's own bf16 kernel is two to four times slower there. A tile skips the keys that none of its queries sees.
"""

from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor


class Tile(NamedTuple):
    queries: int  # How many. They follow those of the tile before.
    keys: slice
    mask: Tensor  # [queries, 1, last keys], 0 or -inf. Every query sees the keys before those.
    kept: bool  # Whether its probabilities are saved for the backward pass, or recomputed.


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, dim] as [key heads, tokens * group, dim], so that no key is copied for its group."""
    return states.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(rows: list[Tensor], tokens: int) -> Tensor:
    """The reverse, from the tiles' parts."""
    return torch.cat(rows, 1).unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def _probabilities(rows: Tensor, keys: Tensor, tile: Tile) -> Tensor:
    scores = torch.bmm(rows, keys.mT)
    scores.unflatten(1, (tile.queries, -1))[..., -tile.mask.shape[2] :].add_(tile.mask)
    return scores.softmax(-1)


class TiledAttention(torch.autograd.Function):
    """Takes and returns [tokens, heads, dim]. One node for a whole layer spares autograd thousands."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[Tile]
    ) -> Tensor:
        group = query.shape[1] // key.shape[1]
        rows = _by_key_head(query * scale, key.shape[1]).split([tile.queries * group for tile in tiles], 1)
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        outputs, saved = [], []
        for queries, tile in zip(rows, tiles, strict=True):
            queries, keys, values = queries.contiguous(), key[:, tile.keys], value[:, tile.keys]
            probabilities = _probabilities(queries, keys.contiguous(), tile)
            outputs.append(torch.bmm(probabilities, values.contiguous()))
            saved += [queries, probabilities if tile.kept else None]
        ctx.save_for_backward(key, value, *saved)
        ctx.scale, ctx.tiles = scale, tiles
        return _by_token(outputs, len(query))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *saved = ctx.saved_tensors
        # A long piece's keys add up gradients from too many tiles for bf16.
        dtype = key.dtype if all(tile.kept for tile in ctx.tiles) else torch.float32
        grad_key, grad_value = (torch.zeros_like(x, dtype=dtype) for x in (key, value))
        grads = _by_key_head(grad_output, len(key)).split([rows.shape[1] for rows in saved[::2]], 1)
        grad_rows = []
        for tile, rows, kept, grad in zip(ctx.tiles, saved[::2], saved[1::2], grads, strict=True):
            keys, values = key[:, tile.keys].contiguous(), value[:, tile.keys].contiguous()
            grad = grad.contiguous()
            probs = kept if tile.kept else _probabilities(rows, keys, tile)
            grad_value[:, tile.keys].add_(torch.bmm(probs.mT, grad))
            # Softmax's backward kernel has no public name, and writing it out takes four kernels.
            grad_scores = torch._softmax_backward_data(torch.bmm(grad, values.mT), probs, -1, probs.dtype)
            grad_key[:, tile.keys].add_(torch.bmm(grad_scores.mT, rows))
            grad_rows.append(torch.bmm(grad_scores, keys))
        grad_query = _by_token(grad_rows, len(grad_output)).mul_(ctx.scale)
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1), None, None
