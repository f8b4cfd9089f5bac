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
    kept: bool  # Whether its probabilities are kept for the backward pass; else they are computed again.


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
        for own, tile in zip(rows, tiles, strict=True):
            own, keys, values = own.contiguous(), key[:, tile.keys], value[:, tile.keys]
            probabilities = _probabilities(own, keys.contiguous(), tile)
            outputs.append(torch.bmm(probabilities, values.contiguous()))
            saved += [own, probabilities if tile.kept else None]
        ctx.save_for_backward(key, value, *saved)
        ctx.scale, ctx.tiles = scale, tiles
        return _by_token(outputs, len(query))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *saved = ctx.saved_tensors
        # A long piece's keys add up gradients from too many tiles for bf16.
        dtype = key.dtype if all(tile.kept for tile in ctx.tiles) else torch.float32
        of_key, of_value = (torch.zeros_like(each, dtype=dtype) for each in (key, value))
        upstreams = _by_key_head(upstream, len(key)).split([own.shape[1] for own in saved[::2]], 1)
        of_rows = []
        for tile, own, kept, of_output in zip(ctx.tiles, saved[::2], saved[1::2], upstreams, strict=True):
            keys, values = key[:, tile.keys].contiguous(), value[:, tile.keys].contiguous()
            of_output = of_output.contiguous()
            probabilities = kept if tile.kept else _probabilities(own, keys, tile)
            of_value[:, tile.keys].add_(torch.bmm(probabilities.mT, of_output))
            # Softmax's backward kernel has no public name, and written out it is four.
            of_scores = torch._softmax_backward_data(
                torch.bmm(of_output, values.mT), probabilities, -1, probabilities.dtype
            )
            of_key[:, tile.keys].add_(torch.bmm(of_scores.mT, own))
            of_rows.append(torch.bmm(of_scores, keys))
        of_query = _by_token(of_rows, len(upstream)).mul_(ctx.scale)
        return of_query, of_key.transpose(0, 1), of_value.transpose(0, 1), None, None
