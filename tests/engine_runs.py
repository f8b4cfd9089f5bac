"""Made-up prompts, and the replies of an engine and of stock transformers."""

import random

import torch

from mixtune.generation.native.prompts import Prompt

# So many that replies end at very different steps.
STOP_IDS = list(range(3, 384, 11))


def make_prompts(seed, count, shared, longest=30, choices=0):
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(3, 384) for _ in range(length)]

    prefix = tokens(shared)
    return [
        Prompt(
            id, prefix + tokens(rng.randint(1, longest)), [tokens(rng.randint(1, 4)) for _ in range(choices)]
        )
        for id in range(count)
    ]


def replies(engine, prompts, settings):
    pairs = [(prompt.id, reply) for finished in engine.run(prompts, settings) for prompt, reply in finished]
    assert sorted(id for id, _ in pairs) == sorted(prompt.id for prompt in prompts)
    return dict(pairs)


def one_by_one(model, prompts, settings):
    expected = {}
    for prompt in prompts:
        ids = torch.tensor([prompt.tokens])
        new = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=settings.stop_ids,
        )[0, ids.shape[1] :].tolist()
        stopped = new[-1] in settings.stop_ids
        expected[prompt.id] = {
            "tokens": new[:-1] if stopped else new,
            "finish": "stop" if stopped else "length",
        }
    return expected


def likelihood(model, prompt, choice):
    labels = torch.tensor([[-100] * len(prompt.tokens) + choice])
    with torch.no_grad():
        return -model(torch.tensor([prompt.tokens + choice]), labels=labels).loss.item() * len(choice)
