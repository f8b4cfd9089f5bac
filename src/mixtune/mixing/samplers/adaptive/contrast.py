"""Examples beside copies in which two of them have exchanged their replies.

Both versions have the same format, style and words. So the difference of their losses says only how well the
replies fit their prompts: it is about 0 for swapped replies, and negative for inverted labels.
"""

import numpy as np

from mixtune.config.objective import Format
from mixtune.data.store.rows import ranges
from mixtune.mixing.batches import Batch

_NEAR = 8  # A partner is sought among so many examples with prompts of a similar length.


def exchanged(batch: Batch, form: Format, seq_len: int) -> tuple[Batch, Batch] | None:
    """Pairs of one source's examples, a row each, as they are and exchanged. None if there is no pair.

    A label is a reply, and so is the second half of a plain text."""
    if form is Format.CLASSES:
        tags = batch.per_piece["tag"]
        pieces = _paired(np.arange(len(tags)), tags.tolist())
        own = batch.apart().select(pieces)
        return (own, own.with_columns(tag=tags[_partners(pieces)])) if len(pieces) else None
    if form not in (Format.CHATS, Format.EXCHANGES):
        return None
    places = np.arange(len(batch.ids)) - np.repeat(batch.starts, batch.lengths)
    begins = batch.supervised & ~np.roll(batch.supervised, 1)
    cuts = np.maximum.reduceat(places * begins, batch.starts)  # Where the last reply begins.
    cuts = np.where(cuts == 1, batch.lengths // 2, cuts)
    firsts, ends = batch.starts + cuts, batch.starts + batch.lengths
    replies = [batch.ids[first:end].tobytes() for first, end in zip(firsts, ends, strict=True)]
    usable = np.flatnonzero(cuts > 0)
    if not len(pieces := _paired(usable[np.argsort(cuts[usable], kind="stable")], replies)):
        return None
    kept = np.minimum((ends - firsts)[pieces], seq_len - np.maximum(cuts[pieces], cuts[_partners(pieces)]))

    def under(prompts: np.ndarray) -> Batch:
        starts = np.column_stack([batch.starts[prompts], firsts[pieces]]).ravel()
        lengths = np.column_stack([cuts[prompts], kept]).ravel()
        at, is_reply = ranges(starts, lengths), np.repeat(np.arange(len(starts)) % 2 == 1, lengths)
        ones, sources = np.ones_like(pieces), batch.piece_sources[pieces]
        return Batch(batch.ids[at], batch.supervised[at] & is_reply, cuts[prompts] + kept, ones, sources)

    return under(pieces), under(_partners(pieces))


def _paired(order: np.ndarray, replies: list[bytes] | list[int]) -> np.ndarray:
    """Pieces in twos, near each other in `order`. Exchanging equal replies would show nothing."""
    waiting, pairs = list[int](), []
    for piece in order.tolist():
        partner = next((other for other in waiting[::-1][:_NEAR] if replies[other] != replies[piece]), None)
        if partner is None:
            waiting.append(piece)
        else:
            waiting.remove(partner)
            pairs += [partner, piece]
    return np.array(pairs, np.int64)


def _partners(pieces: np.ndarray) -> np.ndarray:
    return pieces.reshape(-1, 2)[:, ::-1].ravel()
