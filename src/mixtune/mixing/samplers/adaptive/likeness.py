"""How alike two sources' prompts are, by their tokens alone. It needs no model, so it ranks any number."""

import numpy as np

from mixtune.mixing.batches import Batch

_MOST = 4096  # Tokens in one comparison.


def prompt_tokens(batch: Batch) -> np.ndarray:
    """A text without a prompt counts whole."""
    has_prompt = np.repeat(batch.sum_by_piece(~batch.supervised) > 1, batch.lengths)
    return batch.ids[~(batch.supervised & has_prompt)].astype(np.int64)


def likeness(target: np.ndarray, other: np.ndarray) -> float:
    """1 if `other` overlaps with one half of `target` as much as the other half does."""
    half = min(len(target) // 2, _MOST)
    if not (size := min(half, len(other))):
        return 0.0

    def overlap(tokens: np.ndarray) -> float:
        """Bhattacharyya's. It grows with the sample, so all samples have one size."""
        ids, counts = np.unique(target[:half], return_counts=True)
        parts = tokens[: min(len(tokens) // size, 8) * size].reshape(-1, size)
        found = [np.bincount(part, minlength=ids[-1] + 1)[ids] for part in parts]
        return float(np.sqrt(counts * found).sum(1).mean())

    # Any two texts in one language share over half, by their commonest words.
    return min(1.0, overlap(other) / max(overlap(target[half:]), 1e-9)) ** 3
