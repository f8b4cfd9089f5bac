"""The fast path: no padding, a shared prefix computed once, and a batch that refills as replies finish."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mixtune.generation.native import cpu
from mixtune.generation.native.attention import DecodeStep, KVCache, Layers, Prefill, Stems
from mixtune.generation.native.decoding import Decode, Draft, advance, log_likelihoods, scored
from mixtune.generation.native.prompts import Prompt, Reply, Settings

Finished = list[tuple[Prompt, Reply]]


class Packed:
    def __init__(self, model: Any) -> None:
        self.model = model
        on_cpu = model.device.type == "cpu"
        # Matrix products gain nothing from more, and activations outgrow the caches.
        self.max_rows = 128 if on_cpu else 512
        self.max_prefill = 1024 if on_cpu else 8192
        self.linears = cpu.linear_layers(model)
        self._prefix_tokens: list[int] = []
        self._prefix: Layers = []

    def prefix(self, tokens: list[int]) -> Layers:
        """Keys and values of `tokens`. The last ones are kept, as the next call is likely to share them."""
        if tokens != self._prefix_tokens:
            self._prefix_tokens, self._prefix = [], []
            if tokens:
                slots = KVCache(1, len(tokens))
                prefill = Prefill([], [len(tokens)], self.model.device, slots)
                prefill.run(self.model, tokens, list(range(len(tokens))), [0])
                self._prefix_tokens = tokens
                self._prefix = [(keys[0], values[0]) for keys, values in slots.layers]
        return self._prefix

    def _shared(self, prompts: Sequence[Prompt]) -> int:
        """Compute the prompts' common prefix, and return its length."""
        first, last = min(prompt.tokens for prompt in prompts), max(prompt.tokens for prompt in prompts)
        # Each prompt keeps a token of its own, whose logits start the reply.
        limit = min(len(prompt.tokens) for prompt in prompts) - 1
        length = next((index for index in range(limit) if first[index] != last[index]), limit)
        # Before long prompts, a few shared tokens would not repay the explicit mask that they need.
        if length * 20 < max(len(prompt.tokens) for prompt in prompts):
            length = 0
        self.prefix(first[:length])
        return length

    def generate(
        self, prompts: Sequence[Prompt], settings: Settings, decode: Decode | None, budget: int
    ) -> Iterator[Finished]:
        shared = self._shared(prompts)
        alike: dict[tuple[int, ...], list[Draft]] = {}
        for prompt in sorted(prompts, key=lambda prompt: -len(prompt.tokens)):
            alike.setdefault(tuple(prompt.tokens), []).append(Draft(prompt, settings, decode))
        if len(prompts) >= 2 * len(alike) > 2:  # A lone prompt is the prefix.
            yield from self._in_groups(list(alike.values()), shared, settings, budget)
            return
        waiting = deque(itertools.chain(*alike.values()))

        def size(draft: Draft) -> int:
            return len(draft.prompt.tokens) - shared + settings.max_new_tokens

        while waiting:
            capacity = size(waiting[0])
            rows = max(1, min(self.max_rows, budget // capacity))
            # Cache slots are all sized for the longest prompt, so far shorter prompts get a new batch. Each
            # batch ends in slow steps on its last few rows, so a small gap does not repay one.
            shortest = min(capacity // 2, capacity - 256)
            group: deque[Draft] = deque()
            while waiting and (size(waiting[0]) > shortest or len(group) < min(rows, 8)):
                group.append(waiting.popleft())
            slots = KVCache(_even(len(group), rows), capacity)
            yield from self._generate(group, slots, shared, settings, min(budget, self.max_prefill))
            del slots

    def _generate(
        self, waiting: deque[Draft], slots: KVCache, shared: int, settings: Settings, prefill_tokens: int
    ) -> Iterator[Finished]:
        active: list[Draft] = []  # active[i] lives in slot i.
        filling = True

        def held(draft: Draft) -> int:
            return len(draft.prompt.tokens) - shared + len(draft.tokens) - 1

        while waiting or active:
            free = slots.count - len(active)
            # Waiting for a few free slots makes the prefill worth a pass of its own.
            filling = bool(waiting) and free > 0 and (filling or free * 8 >= slots.count)
            if filling:
                width = len(waiting[0].prompt.tokens)
                count = min(free, len(waiting), _rows(prefill_tokens, width - shared, shared))
                drafts = [waiting.popleft() for _ in range(count)]
                logits = self._prefill(drafts, slots, len(active))
                active += drafts
            else:
                drafts = active
                step = DecodeStep(self._prefix, list(map(held, drafts)), self.model.device, slots)
                logits = self._step(drafts, step)
            advance(drafts, logits, settings)
            if finished := [(draft.prompt, draft.reply) for draft in drafts if draft.reply]:
                _retire(active, slots, held)
                yield finished

    def _in_groups(
        self, groups: list[list[Draft]], shared: int, settings: Settings, budget: int
    ) -> Iterator[Finished]:
        """Each group has one prompt, and the longest come first."""
        size = min(max(map(len, groups)), self.max_rows, max(1, budget // (2 * settings.max_new_tokens)))
        waiting = [group[at : at + size] for group in groups for at in range(0, len(group), size)]
        while waiting:
            width = len(waiting[0][0].prompt.tokens) - shared
            most = min(self.max_rows // size, budget // (width + size * settings.max_new_tokens))
            count = _even(len(waiting), max(1, most))
            wave, waiting = waiting[:count], waiting[count:]
            yield from self._wave(wave, settings, _rows(min(budget, self.max_prefill), width, shared))

    def _wave(self, groups: list[list[Draft]], settings: Settings, per_prefill: int) -> Iterator[Finished]:
        device, firsts = self.model.device, [group[0] for group in groups]
        lengths = [len(draft.prompt.tokens) - len(self._prefix_tokens) for draft in firsts]
        cache, size = KVCache(len(groups), lengths[0]), max(map(len, groups))
        stems = Stems(cache, torch.tensor(lengths, device=device), size)
        place = {draft: at * size + n for at, group in enumerate(groups) for n, draft in enumerate(group)}
        active, slots = list(place), KVCache(len(place), settings.max_new_tokens)
        starts = range(0, len(groups), per_prefill)
        logits = torch.cat([self._prefill(firsts[at : at + per_prefill], cache, at) for at in starts])
        logits = logits[[place[draft] // size for draft in active]]

        def held(draft: Draft) -> int:
            return len(draft.tokens) - 1

        while True:
            advance(active, logits, settings)
            if finished := [(draft.prompt, draft.reply) for draft in active if draft.reply]:
                _retire(active, slots, held)
                yield finished
            if not active:
                return
            places = [place[draft] for draft in active]
            step = DecodeStep(self._prefix, list(map(held, active)), device, slots, stems, places)
            logits = self._step(active, step)

    def _prefill(self, drafts: list[Draft], slots: KVCache, first: int) -> Any:
        shared = len(self._prefix_tokens)
        pieces = [draft.prompt.tokens[shared:] for draft in drafts]
        lengths = [len(piece) for piece in pieces]
        with cpu.transposed_linears(self.linears):
            return Prefill(self._prefix, lengths, self.model.device, slots, first).run(
                self.model,
                [token for piece in pieces for token in piece],
                [shared + offset for length in lengths for offset in range(length)],
                [end - 1 for end in itertools.accumulate(lengths)],
            )

    def _step(self, drafts: list[Draft], step: DecodeStep) -> Any:
        count = len(drafts)
        drafts = drafts + drafts[-1:] * (cpu.whole_tiles(count) - count if self.linears else 0)
        tokens = [draft.tokens[-1] for draft in drafts]
        positions = [len(draft.prompt.tokens) + len(draft.tokens) - 1 for draft in drafts]
        with cpu.transposed_linears(self.linears):
            return step.run(self.model, tokens, positions, list(range(len(tokens))))[:count]

    def score(self, prompts: Sequence[Prompt], budget: int) -> Iterator[Finished]:
        """The likelihood of every choice, with each prompt computed once."""
        shared = self._shared(prompts)

        def size(prompt: Prompt) -> int:
            return len(prompt.tokens) - shared + sum(len(choice) - 1 for choice in prompt.choices)

        waiting = deque(sorted(prompts, key=size, reverse=True))
        while waiting:
            count = min(
                len(waiting),
                _rows(min(budget, self.max_prefill), size(waiting[0]), shared),
                max(1, 2 * self.max_rows // sum(map(len, waiting[0].choices))),  # Bounds the logits.
            )
            batch = [waiting.popleft() for _ in range(count)]
            tokens: list[int] = []
            positions: list[int] = []
            branches: list[int] = []
            keep: list[int] = []
            for prompt in batch:
                end = len(prompt.tokens)
                tokens += prompt.tokens[shared:]
                positions += range(shared, end)
                branches += [0] * (end - shared)
                last = len(tokens) - 1
                for branch, choice in enumerate(prompt.choices, start=1):
                    keep += [last, *range(len(tokens), len(tokens) + len(choice) - 1)]
                    tokens += choice[:-1]
                    positions += range(end, end + len(choice) - 1)
                    branches += [branch] * (len(choice) - 1)
            prefill = Prefill(self._prefix, list(map(size, batch)), self.model.device, branches=branches)
            targets = [token for prompt in batch for choice in prompt.choices for token in choice]
            logprobs = iter(log_likelihoods(prefill.run(self.model, tokens, positions, keep), targets))
            yield [
                (prompt, scored([sum(itertools.islice(logprobs, len(choice))) for choice in prompt.choices]))
                for prompt in batch
            ]


def _rows(tokens: int, width: int, shared: int) -> int:
    """Sequences per prefill. Each takes a copy of the prefix too, though of one layer at a time."""
    return max(1, tokens // (width + shared // 8))


def _even(count: int, most: int) -> int:
    """How many to take at a time: 130 prompts run as 65 and 65, not as 128 and 2."""
    return -(-count // -(-count // most))


def _retire(active: list[Draft], slots: KVCache, held: Callable[[Draft], int]) -> None:
    """Drop the finished drafts, filling their slots from the end so that the rest stay contiguous."""
    for slot, draft in enumerate(active):
        if draft.reply and "error" in draft.reply:
            slots.wipe(slot)
    count = sum(draft.reply is None for draft in active)
    holes = [slot for slot in range(count) if active[slot].reply]
    movers = [slot for slot in range(count, len(active)) if not active[slot].reply]
    slots.move(movers, holes, max((held(active[slot]) for slot in movers), default=0))
    for hole, mover in zip(holes, movers, strict=True):
        active[hole] = active[mover]
    del active[count:]
