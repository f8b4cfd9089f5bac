"""Lazy weights give what real ones do, and are never all in memory."""

import random
import weakref

import pytest
import torch
from safetensors.torch import load_file
from support import TINY_ARCHITECTURES, make_tiny_model
from transformers import AutoModelForCausalLM

from mixtune.config.training import Adapter, Model
from mixtune.export import weights
from mixtune.models import lazy, load, stored

EXPERTS = TINY_ARCHITECTURES["llama"] | {"num_local_experts": 8, "tie_word_embeddings": False}
OPERATIONS = [
    lambda a, b: a.T,
    lambda a, b: a @ b,
    lambda a, b: torch.stack([a, b])[1],
    lambda a, b: torch.cat([a, b]).chunk(2)[0],
    lambda a, b: a.to(torch.bfloat16).float(),
    lambda a, b: a.clone().add_(b),
    lambda a, b: (a * 2).T.mul_(b),
    lambda a, b: a / b.abs().sum().item(),
    lambda a, b: a + torch.ones(4, 4),
]


@pytest.mark.parametrize("seed", range(5))
def test_any_chain_of_operations_gives_the_real_values(seed):
    draw, real = random.Random(seed), list(torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(seed)))
    ours = [lazy.defer(each.clone()) for each in real]
    for operation in draw.choices(OPERATIONS, k=12):
        at = draw.choices(range(len(real)), k=2)
        for tensors in (real, ours):
            tensors.append(operation(*(tensors[index] for index in at)))
    torch.testing.assert_close([lazy.read(each) for each in ours], real)


def test_a_change_is_kept_or_refused_and_never_lost():
    weight = torch.nn.Parameter(lazy.defer(torch.ones(2, 2)))
    before = weight.detach() * 1
    weight.data += 1
    assert lazy.read(weight).tolist() == [[2, 2]] * 2 and lazy.read(before).tolist() == [[1, 1]] * 2
    weight.data.normal_()
    assert torch.equal(lazy.read(weight), lazy.read(weight))
    weight.data[0] = 5
    with pytest.raises(RuntimeError, match="not in memory"):
        lazy.read(weight)


@pytest.fixture
def reads(monkeypatch):
    """The name of each matrix that is read from a model's files, and how many others were alive then."""
    log, alive, real = [], weakref.WeakSet(), stored._tensor

    def tensor(file, key):
        def read():
            if (values := lazy.read(plain)).ndim > 1:
                log.append((key, len(alive)))
                alive.add(values.untyped_storage())
            return values

        plain = real(file, key)
        return lazy.of(plain.shape, read, plain.dtype)

    monkeypatch.setattr(stored, "_tensor", tensor)
    return log


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "mixtral"])
def test_loads_and_saves_as_transformers_does(tmp_path, reads, name):
    make_tiny_model(tmp_path / "made", name, **TINY_ARCHITECTURES.get(name, EXPERTS))
    AutoModelForCausalLM.from_pretrained(tmp_path / "made").bfloat16().save_pretrained(
        tmp_path / "base", max_shard_size="20KB"
    )
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    ours, is_whole = load.load(load.Spec(Model(str(tmp_path / "base")), Adapter(), 0, 8), 0)
    assert is_whole and not reads
    stock.save_pretrained(tmp_path / "stock")
    weights.save(ours, tmp_path / "ours")
    assert len(reads) == len(dict(reads))
    saved = [load_file(tmp_path / each / "model.safetensors") for each in ("ours", "stock")]
    torch.testing.assert_close(*saved, atol=0, rtol=0)
    ids = torch.arange(5, 25)[None]
    with torch.no_grad():
        torch.testing.assert_close(ours(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("extra", [(), ("adapter.dora=true",)], ids=["lora", "dora"])
def test_trials_and_export_hold_few_matrices_at_a_time(train, reads, extra):
    # In fp32 training would keep the very tensors that were read.
    train("adapter=lora", "train.precision=bf16", "train.steps=1", *extra)
    assert len(dict(reads)) == 15 and max(alive for _, alive in reads) <= 2
