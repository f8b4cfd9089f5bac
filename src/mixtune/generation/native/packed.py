"""The fast path: no padding, a shared prefix computed once, and a batch that refills as replies finish."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from mixtune.generation.native import cpu
from mixtune.generation.native.attention import DecodeStep, KVCache, Layers, Prefill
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
        waiting = deque(sorted(prompts, key=lambda prompt: -len(prompt.tokens)))

        def size(prompt: Prompt) -> int:
            return len(prompt.tokens) - shared + settings.max_new_tokens

        while waiting:
            capacity = size(waiting[0])
            rows = max(1, min(self.max_rows, budget // capacity))
            # Cache slots are all sized for the longest prompt, so far shorter prompts get a new batch. Each
            # batch ends in slow steps on its last few rows, so a small gap does not repay one.
            shortest = min(capacity // 2, capacity - 256)
            group: deque[Draft] = deque()
            while waiting and (size(waiting[0]) > shortest or len(group) < min(rows, 8)):
                group.append(Draft(waiting.popleft(), settings, decode))
            # Even waves: 130 prompts run as 65 and 65, not as 128 and 2.
            waves = -(-len(group) // rows)
            slots = KVCache(-(-len(group) // waves), capacity)
            yield from self._generate(group, slots, shared, settings, min(budget, self.max_prefill))
            del slots

    def _generate(
        self, waiting: deque[Draft], slots: KVCache, shared: int, settings: Settings, prefill_tokens: int
    ) -> Iterator[Finished]:
        device = self.model.device
        active: list[Draft] = []  # active[i] lives in slot i.
        filling = True
        while waiting or active:
            free = slots.count - len(active)
            # Waiting for a few free slots makes the prefill worth a pass of its own.
            filling = bool(waiting) and free > 0 and (filling or free * 8 >= slots.count)
            if filling:
                width = len(waiting[0].prompt.tokens)
                count = min(free, len(waiting), _rows(prefill_tokens, width - shared, shared))
                drafts = [waiting.popleft() for _ in range(count)]
                pieces = [draft.prompt.tokens[shared:] for draft in drafts]
                lengths = [len(piece) for piece in pieces]
                logits = Prefill(self._prefix, lengths, device, slots, len(active)).run(
                    self.model,
                    [token for piece in pieces for token in piece],
                    [shared + offset for length in lengths for offset in range(length)],
                    [end - 1 for end in itertools.accumulate(lengths)],
                )
                active += drafts
            else:
                drafts = active
                positions = [len(draft.prompt.tokens) + len(draft.tokens) - 1 for draft in drafts]
                logits = self._step([draft.tokens[-1] for draft in drafts], positions, slots)
            advance(drafts, logits, settings)
            if finished := [(draft.prompt, draft.reply) for draft in drafts if draft.reply]:
                _retire(active, slots, shared)
                yield finished

    def _step(self, tokens: list[int], positions: list[int], slots: KVCache) -> Any:
        count, shared = len(tokens), len(self._prefix_tokens)
        lengths = [position - shared for position in positions]
        step = DecodeStep(self._prefix, lengths, self.model.device, slots)
        filler = cpu.whole_tiles(count) - count if self.linears else 0
        tokens, positions = (row + row[-1:] * filler for row in (tokens, positions))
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


def _retire(active: list[Draft], slots: KVCache, shared: int) -> None:
    """Drop the finished drafts, filling their slots from the end so that the rest stay contiguous."""
    for slot, draft in enumerate(active):
        if draft.reply and "error" in draft.reply:
            slots.wipe(slot)
    count = sum(draft.reply is None for draft in active)
    holes = [slot for slot in range(count) if active[slot].reply]
    movers = [slot for slot in range(count, len(active)) if not active[slot].reply]
    lengths = [len(active[slot].prompt.tokens) + len(active[slot].tokens) - shared for slot in movers]
    slots.move(movers, holes, max(lengths, default=0))
    for hole, mover in zip(holes, movers, strict=True):
        active[hole] = active[mover]
    del active[count:]
