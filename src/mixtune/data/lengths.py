"""How long the sources' examples are, and the row length that follows from that."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from mixtune.config.chosen import Choice

_SHORTEST_ROW = 128
_USUAL_ROW = 2048  # A longer row is only for conversations, and not for the longest hundredth of them.
_LONGEST_ROW = 16384
_PIECES = 64  # Long texts are cut into rows, and few of them into at least so many.
_POWERS = 33


@dataclasses.dataclass
class Lengths:
    """Of one source. `whole[p]` examples that cannot be split need a row of 2**p tokens, and no shorter."""

    whole: list[int]
    longest: int = 0  # Of those.
    longest_reply: int = 0
    longest_text: int = 0  # These can be split.
    text_tokens: int = 0


def measure(blocks: Iterable[np.ndarray], in_pairs: bool) -> Lengths:
    counts, lengths = np.zeros(_POWERS, np.int64), Lengths([])
    for block in blocks:
        texts, others = block["length"][block["splittable"]], block[~block["splittable"]]
        # Each side of a pair may fill a row.
        sizes = np.maximum(others["tag"], others["length"] - others["tag"]) if in_pairs else others["length"]
        counts += np.bincount(np.frexp(sizes - 1)[1], minlength=_POWERS)
        lengths.longest = max(lengths.longest, int(sizes.max(initial=0)))
        replies = np.minimum(others["targets"], sizes)
        lengths.longest_reply = max(lengths.longest_reply, int(replies.max(initial=0)))
        lengths.longest_text = max(lengths.longest_text, int(texts.max(initial=0)))
        lengths.text_tokens += int(texts.sum(dtype=np.int64))
    return dataclasses.replace(lengths, whole=counts.tolist())


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def row_length(sources: Iterable[Lengths], context: int | None) -> Choice:
    """The shortest row that holds the examples, as a batch is at least one row."""
    sources, length, reason = list(sources), _SHORTEST_ROW, "every example fits"
    longest = max(source.longest for source in sources)
    for source in sources:
        fitting = np.cumsum(source.whole)
        most = 1 << int(np.searchsorted(fitting, 0.99 * fitting[-1]))
        length = max(length, min(_power_of_two(source.longest), max(most, _USUAL_ROW)))
    if longest > length:
        reason = f"99% of each source's examples fit; the longest has {longest:,} tokens"
    elif longest:
        reason = f"the longest example has {longest:,} tokens"
    text = max(source.longest_text for source in sources)
    tokens = sum(source.text_tokens for source in sources)
    length = max(length, min(_power_of_two(text), _power_of_two(tokens // _PIECES + 1) // 2, _USUAL_ROW))
    if text > length >= longest:
        reason = f"texts of up to {text:,} tokens are split into rows"
    elif longest < text <= length:
        reason = f"the longest text has {text:,} tokens"
    if context and context < min(length, _LONGEST_ROW):
        return Choice(context, "the model takes no more")
    if length > _LONGEST_ROW:
        return Choice(_LONGEST_ROW, f"no more is chosen, though the longest example has {longest:,} tokens")
    return Choice(length, reason)
