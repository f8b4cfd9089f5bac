"""A source's `teacher`, under any objective of a causal model.

`Answering` runs before the objective's own transforms, and turns a taught source's prompts into the student's
replies. `Teaching` runs after them, and adds the columns that `DecoderObjective.goal` reads.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from mixtune.data.form import SUPERVISED
from mixtune.data.store import cache
from mixtune.data.store.rows import ranges
from mixtune.errors import UserError
from mixtune.launch.world import AllRanksFailed, World
from mixtune.mixing.batches import Batch, join, rank_rows
from mixtune.objectives import replies, teacher_cache
from mixtune.objectives.decoder import DecoderObjective
from mixtune.objectives.lessons import Lesson, distributions
from mixtune.objectives.teacher_cache import TeacherCache
from mixtune.objectives.transforms import Origin, Policy, Transform

_TOKENS_PER_RANK = 2**15  # That are computed and stored at a time.


class Teacher(NamedTuple):
    name: str
    identity: Any  # All that its outputs depend on. Only rank 0's is read.
    # Entering is a collective, and gives its model on this rank. `True` asks that it stay for the whole run.
    lent: Callable[[bool], AbstractContextManager[DecoderObjective]]


class Answering(Transform):
    def __init__(self, origin: Origin, sources: list[int]) -> None:
        self._origin, self._sources, self._names = origin, sources, list(origin.sources)
        self._metrics: dict[str, float] = {}

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        rows = np.flatnonzero(np.isin(batch.sources, self._sources))
        if batch.step:
            self._metrics = {}
        if not len(rows):
            return batch
        assert self._origin.generating
        prompts, started = batch.select(rows), time.perf_counter()
        names = [f"{batch.step}/{row}" for row in rows] if batch.step else replies.held_out_names(prompts)
        asked = replies.asked(prompts, names, [1] * len(rows))
        with self._origin.generating() as generate:
            written = replies.shared_out(
                policy.world, asked, lambda own: replies.sample(generate, own), batch.step
            )
        for source in np.unique(prompts.sources) if batch.step else ():
            own = [group[0] for x, group in zip(asked, written, strict=True) if x.source == source]
            self._metrics |= {f"{name}/{self._names[source]}": x for name, x in replies.measured(own).items()}
        if batch.step:
            self._metrics["sampling_seconds"] = time.perf_counter() - started
        columns = {"tag": np.full(len(rows), SUPERVISED), "details": np.full(len(rows), None)}
        answered, others = (
            replies.as_batch(asked, written).with_columns(**columns),
            np.setdiff1d(range(len(batch)), rows),
        )
        both = join([batch.select(others), answered]).select(np.argsort([*others, *rows]))
        return dataclasses.replace(both, step=batch.step)

    def metrics(self) -> dict[str, float]:
        return self._metrics


def _states(
    teacher: DecoderObjective, batch: Batch, tokens: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """By micro-batch, which of the supervised tokens it has, counted in order, and `teacher.states`."""
    device = next(teacher.parameters()).device
    counted = dataclasses.replace(batch, per_piece={}, per_token={"place": np.cumsum(batch.supervised) - 1})
    for micro in DecoderObjective.splitter(teacher, World(), tokens, None).split(counted):
        if not micro.idle:
            with torch.no_grad(), teacher.autocast(micro := micro.to(device)):
                states = teacher.states(micro)[0]
            yield micro.per_target["place"], states


class Teaching(Transform):
    measures = ("kl",)

    def __init__(self, origin: Origin, teachers: Mapping[int, Teacher], student: DecoderObjective) -> None:
        """`teachers` are by the places of their sources. Make it before the first update."""
        self._origin, self._student = origin, student
        self._vocabulary = student.lessons.vocabulary = student.model.config.get_text_config().vocab_size
        sources = list(origin.sources.values())
        self._live = {at: teacher for at, teacher in teachers.items() if sources[at].train.are_prompts}
        self._fixed = {at: teacher for at, teacher in teachers.items() if at not in self._live}
        self._caches: dict[str, TeacherCache] = {}

    def start(self, batches: Iterable[Batch], policy: Policy) -> str | None:
        """Compute what the cache lacks, with one teacher in memory at a time."""
        world, said = policy.world, []
        for name, teacher in {teacher.name: teacher for teacher in self._fixed.values()}.items():
            if name not in self._caches:
                identity = [world.from_main(teacher.identity), self._vocabulary]
                self._caches[name] = TeacherCache(self._origin.cache_dir, identity)
            stored, started = self._caches[name], time.perf_counter()
            places = [at for at, each in self._fixed.items() if each.name == name]
            with ExitStack() as stack:
                if world.is_main:  # Of a sweep's parallel jobs, one computes and the others wait.
                    stack.enter_context(cache.locked(stored.folder, list(self._origin.sources)[places[0]]))
                stored.open(world.from_main(stored.intact_parts() if world.is_main else []))
                model, tokens = None, 0
                for pieces in self._missing(batches, places, stored, world.size):
                    model = model or stack.enter_context(teacher.lent(False))
                    self._compute(pieces, model, stored, policy)
                    tokens += int(pieces.supervised.sum())
                del model
            seconds = time.perf_counter() - started
            how = f"{tokens:,} new token(s) took {seconds:.1f} s" if tokens else "all were in the cache"
            said.append(f"the distributions of the teacher {name}: {how}.")
        return " ".join(said)

    @staticmethod
    def _missing(
        batches: Iterable[Batch], places: list[int], stored: TeacherCache, ranks: int
    ) -> Iterator[Batch]:
        """The pieces that the cache lacks, each as a row. Store them before asking for the next."""
        waiting, keys, tokens = [], set[int](), 0
        for batch in batches:
            pieces = np.flatnonzero(np.isin(batch.piece_sources, places))
            new = dict(zip(teacher_cache.keys_of(batch, pieces), pieces.tolist(), strict=True))
            if new := {key: at for key, at in new.items() if key not in stored and key not in keys}:
                waiting.append(batch.apart().select(list(new.values())))
                keys, tokens = keys | new.keys(), tokens + len(waiting[-1].ids)
            if tokens >= _TOKENS_PER_RANK * ranks:
                yield join(waiting)
                waiting, keys, tokens = [], set(), 0
        if waiting:
            yield join(waiting)

    def _compute(self, pieces: Batch, model: DecoderObjective, stored: TeacherCache, policy: Policy) -> None:
        world = policy.world
        own = pieces.select(rank_rows(pieces, world.size)[world.rank])
        keys, counts = teacher_cache.keys_of(own, range(len(own))), own.sum_by_piece(own.supervised).tolist()
        # Seeded by the piece, so that its entries are the same in whatever run they are made.
        draws = [np.random.default_rng(key).random(count) for key, count in zip(keys, counts, strict=True)]
        uniform = torch.from_numpy(np.concatenate([[], *draws])).to(world.device)
        entries, logits = np.zeros(len(uniform), teacher_cache.ENTRY), _logits(model)
        size = max(1, (2**26 if world.on_gpu else 2**23) // self._vocabulary)
        for places, states in _states(model, own, policy.splitter.tokens):
            for at, chunk in zip(places.split(size), states.split(size), strict=True):
                odds = distributions(logits(chunk), self._vocabulary)
                entries[at.cpu().numpy()] = teacher_cache.compress(odds, uniform[at])
        if not all(world.gather(bool(np.isfinite(entries["offset"]).all()))):
            raise AllRanksFailed("a teacher's output is not finite. Try a wider train.precision.")
        stored.open(filter(None, world.gather(stored.write(keys, counts, entries) if keys else None)))

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        self._student.lessons.lessons = []
        rows = np.flatnonzero(np.isin(batch.sources, [*self._live, *self._fixed]))
        if not len(rows):
            return batch
        if batch.step:
            return self._taught(batch, policy, self._fixed)
        # Held-out text keeps its usual loss, which can be compared with a run that has no teacher.
        kl = np.full(len(batch.lengths), np.nan)
        taught = self._taught(batch.select(rows), policy, self._fixed)
        kl[np.isin(batch.piece_rows, rows)] = policy.evaluate(taught, "an evaluation")[:, 0]
        has_live = np.isin(batch.sources, list(self._live)).any()
        return (self._taught(batch, policy, {}) if has_live else batch).with_columns(teacher_kl=kl)

    def _taught(self, batch: Batch, policy: Policy, fixed: Mapping[int, Teacher]) -> Batch:
        """A token without a teacher has all the weight on itself, and one with a live teacher has none."""
        ids, weights = (
            np.zeros((len(batch.ids), teacher_cache.KEPT), kind) for kind in (np.int32, np.float32)
        )
        ids[:, 0], weights[:, 0], offsets = batch.ids, 1, np.zeros(len(batch.ids), np.float32)
        sources, owners = batch.piece_sources, np.repeat(batch.piece_sources, batch.lengths)
        for source, teacher in fixed.items():
            if keys := teacher_cache.keys_of(batch, np.flatnonzero(sources == source)):
                entries = np.concatenate([self._caches[teacher.name][key] for key in keys])
                at = np.flatnonzero(batch.supervised & (owners == source))
                ids[at], offsets[at] = entries["ids"], entries["offset"]
                weights[at] = teacher_cache.weights_of(entries["top"])
        columns = {"teacher_ids": ids, "teacher_weights": weights, "teacher_offset": offsets}
        if (is_live := np.isin(owners, list(self._live))).any():
            weights[is_live], columns["lesson"] = 0, self._lessons(batch, policy)
        return dataclasses.replace(batch, per_token=batch.per_token | columns)

    def _lessons(self, batch: Batch, policy: Policy) -> np.ndarray:
        """Run the live teachers on the rows that this rank will train on. Returns their tokens' numbers."""
        world, numbers, lessons = policy.splitter.world, np.zeros(len(batch.ids), np.int64), list[Lesson]()
        own = rank_rows(batch, world.size)[world.rank]
        present = {self._live[at].name: self._live[at] for at in np.unique(batch.sources) if at in self._live}
        for name, teacher in present.items():
            rows = own[np.isin(batch.sources[own], [at for at, x in self._live.items() if x.name == name])]
            with teacher.lent(True) as model:
                if not model.paths.chunked_head:
                    raise UserError(
                        f"the teacher {name} has a head that cannot be run on its own, so it cannot grade "
                        "sampled replies. Give its source fixed replies."
                    )
                if not (parts := list(_states(model, batch.select(rows), policy.splitter.tokens))):
                    continue
                places, states = map(torch.cat, zip(*parts, strict=True))
                pieces = np.isin(batch.piece_rows, rows)
                tokens = ranges(batch.starts[pieces], batch.lengths[pieces])
                first = 1 + sum(len(lesson.states) for lesson in lessons)
                numbers[tokens[batch.supervised[tokens]]] = first + places.argsort().cpu().numpy()
                lessons.append(Lesson(states, model.head.scorer()))
        self._student.lessons.lessons = lessons
        return numbers

    def measured(self, batch: Batch, losses: np.ndarray) -> dict[str, np.ndarray]:
        is_taught = np.isin(batch.piece_sources, [*self._live, *self._fixed])
        return {"kl": np.where(is_taught, batch.per_piece.get("teacher_kl", losses), np.nan)}


def _logits(model: DecoderObjective) -> Callable[[torch.Tensor], torch.Tensor]:
    return model.head.scorer() if model.paths.chunked_head else lambda logits: logits
