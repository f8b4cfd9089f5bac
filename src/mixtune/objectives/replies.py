"""Have the model answer a batch's prompts, and make a batch of its replies."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from mixtune.errors import JobFailed, UserError
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.objectives.transforms import Generate, Reply, TransformFailed

T = TypeVar("T")


class Asked(NamedTuple):
    source: int
    tokens: list[int]
    details: bytes
    name: str  # Seeds its replies, so it has nothing of the rank.
    replies: int


def prompt_rows(batch: Batch) -> np.ndarray:
    details = batch.per_piece.get("details", ())
    return batch.piece_rows[[at for at, line in enumerate(details) if line is not None]]


def asked(prompts: Batch, names: Sequence[str], replies: Sequence[int]) -> list[Asked]:
    tokens = [part.tolist() for part in np.split(prompts.ids, prompts.starts[1:])][: len(prompts)]
    details = prompts.per_piece.get("details", ())
    columns = zip(prompts.sources.tolist(), tokens, details, names, replies, strict=True)
    return [Asked(*values) for values in columns]


def sample(generate: Generate, prompts: Sequence[Asked]) -> list[list[Reply]]:
    keys = [[xxh3_64_intdigest(f"{x.name}/{n}".encode()) for n in range(x.replies)] for x in prompts]
    written = generate({key: x.tokens for x, own in zip(prompts, keys, strict=True) for key in own})
    return [[written[key] for key in own] for own in keys]


def shared_out(
    world: World, prompts: Sequence[Asked], work: Callable[[Sequence[Asked]], list[T]], step: int
) -> list[T]:
    """A collective: each rank does `work` on its share. All get every result, or raise the first error."""
    results, error = [], None
    try:
        results = work(prompts[world.rank :: world.size])
    except (UserError, JobFailed) as failure:
        error = f"in {f'step {step}' if step else 'an evaluation'}, {failure}"
    shares = world.gather((results, error))
    for _, error in shares:
        if error:
            raise TransformFailed(error)
    return [shares[at % world.size][0][at // world.size] for at in range(len(prompts))]


def measured(written: Sequence[Reply]) -> dict[str, float]:
    """The mean surprise at the sampled tokens estimates the entropy without bias."""
    tokens = sum(len(reply.tokens) for reply in written)
    return {
        "length": tokens / len(written),
        "entropy": -sum(sum(reply.logprobs) for reply in written) / tokens,
        "cut_off": sum(reply.cut_off for reply in written) / len(written),
    }


def held_out_names(prompts: Batch) -> list[str]:
    """The same in every evaluation, so that two differ by the model alone."""
    return [f"held out/{xxh3_64_hexdigest(line)}" for line in prompts.per_piece["details"]]


def as_batch(prompts: Sequence[Asked], replies: Sequence[Sequence[Reply]]) -> Batch:
    """A row for each prompt, and in it a piece for each reply. "sampled" has the sampler's log-probs."""
    pieces = [(x.tokens, reply) for x, group in zip(prompts, replies, strict=True) for reply in group]
    ids = np.fromiter(itertools.chain.from_iterable(x + reply.tokens for x, reply in pieces), np.int64)
    sizes = np.array([(len(x), len(reply.tokens)) for x, reply in pieces], np.int64).reshape(-1, 2)
    supervised = np.repeat(np.tile([False, True], len(pieces)), sizes.ravel())
    sampled = np.zeros(len(ids), np.float32)
    sampled[supervised] = [value for _, reply in pieces for value in reply.logprobs]
    per_row, sources = np.array([list(map(len, replies)), [x.source for x in prompts]], np.int64)
    return Batch(ids, supervised, sizes.sum(1), per_row, sources, per_token={"sampled": sampled})
