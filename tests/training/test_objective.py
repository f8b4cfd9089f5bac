"""Packed rows against stock transformers on each example alone."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from packed_batches import assert_matches_stock, make_batch
from training_runs import pieces_of
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.launch.world import World
from mixtune.models import attention, packing, trials
from mixtune.models.head import ChunkedHead, LogitRule
from mixtune.models.trials import FastPaths, probe
from mixtune.objectives.micro_batches import Splitter


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "mistral", "granite", "cohere", "gemma2"])
def test_fast_paths_give_the_stock_loss_and_gradients(tiny_models, name):
    model, stock = (
        AutoModelForCausalLM.from_pretrained(tiny_models(name), use_kernels=False) for _ in range(2)
    )
    paths, notes = probe(model)
    assert (paths, notes) == (FastPaths(packed=True, chunked_head=True), [])
    assert_matches_stock(model, stock, paths)


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_an_architecture_that_leaks_is_found_and_trained_unpacked(tiny_models, name):
    model, stock = (
        AutoModelForCausalLM.from_pretrained(tiny_models(name), use_kernels=False) for _ in range(2)
    )
    paths, notes = probe(model)
    assert not paths.packed and "trained unpacked" in notes[0]
    assert_matches_stock(model, stock, paths)


def test_a_sliding_window_that_only_the_mask_applies_is_not_lost(tiny_models):
    paths, notes = probe(AutoModelForCausalLM.from_pretrained(tiny_models("phimoe")))
    assert not paths.packed and "sliding window" in notes[0]


def test_a_logit_rule_that_we_do_not_know_is_kept(tiny_models, monkeypatch):
    monkeypatch.setattr(LogitRule, "of", lambda architecture: LogitRule())
    model, stock = (AutoModelForCausalLM.from_pretrained(tiny_models("granite")) for _ in range(2))
    paths, notes = probe(model)
    assert paths == FastPaths(packed=True, chunked_head=False) and "full logits" in notes[0]
    assert_matches_stock(model, stock, paths)


def test_chunked_head_in_bf16_over_several_chunks_of_the_vocabulary():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 5000, bias=False), torch.randn(20, 8, requires_grad=True)
    targets, inputs = torch.randint(5000, (20,)), [hidden, head.weight]
    total, _ = ChunkedHead(head, LogitRule(), torch.bfloat16).summed_loss(hidden, targets, 1.0)
    expected = torch.nn.functional.cross_entropy(head(hidden), targets, reduction="sum")
    ours, theirs = (torch.autograd.grad(each, inputs) for each in (total, expected))
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0)


def test_chunked_head_with_a_bias_and_several_chunks():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 70_000), torch.randn(300, 8, requires_grad=True)
    targets, inputs = torch.randint(70_000, (300,)), [hidden, *head.parameters()]
    total, losses = ChunkedHead(head, LogitRule(0.5, 3.0), torch.float32).summed_loss(hidden, targets, 0.25)
    expected = torch.nn.functional.cross_entropy(
        3 * (head(hidden) * 0.5 / 3).tanh(), targets, reduction="none"
    )
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(
        torch.autograd.grad(total * 0.1, inputs), torch.autograd.grad(expected.sum() * 0.1, inputs)
    )


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_is_each_pieces_own_on_every_kernel(monkeypatch, dtype, window):
    """In bf16 the longest piece computes its probabilities again, and the others keep theirs."""
    monkeypatch.setattr(packing, "_MOST_KEYS_KEPT", 110)
    rows = [[10], [100, 2, 17], [30, 30, 30, 9, 1], [120]]
    (batch,) = Splitter(World(), True, 1000, None).split(make_batch(rows))
    assert any(batch.prefix_lengths) and max(batch.lengths) > 110
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, batch.input_ids.numel(), 8, requires_grad=True) for heads in (6, 2, 2)]
    layout = packing.PackedLayout(torch.device("cpu"), batch.lengths, batch.prefix_lengths, batch.context)
    ours, _ = attention.attend(
        None,
        *(each.to(dtype) for each in inputs),
        None,
        packed_layout=layout,
        scaling=0.3,
        sliding_window=window,
    )
    expected = []
    for at, prefix_length in zip(batch.context.split(batch.lengths), batch.prefix_lengths, strict=True):
        query, key, value = (each[0, :, at].repeat_interleave(6 // each.shape[1], 0) for each in inputs)
        seen = torch.ones(len(at), len(at), dtype=torch.bool).tril().triu(1 - (window or len(at)))
        scores = (0.3 * query @ key.mT).masked_fill(~seen, -torch.inf)
        expected.append((scores.softmax(-1) @ value)[:, prefix_length:].transpose(0, 1))
    upstream = torch.randn(ours.shape)
    ours, theirs = (
        [each, *torch.autograd.grad(each, inputs, upstream)]
        for each in (ours.float(), torch.cat(expected)[None])
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5 if dtype is torch.float32 else 0.08, rtol=0)


def test_flash_attention_is_refused_where_it_cannot_run():
    problem = trials.varlen_problem(torch.device("cpu"), torch.bfloat16, (4, 2, 16, 16))
    assert "_flash_attention_forward" in problem and "'CPU' backend" in problem


def plain_flash_attention(monkeypatch, corner="lower right", gqa_flag=True):
    """A plain kernel with FlashAttention's arguments and limits. Returns the head sizes that it was given."""
    sizes = []

    def kernel(query, key, value, query_offsets, key_offsets, max_q, max_k, *, scale, window_size):
        assert window_size == (-1, 0) and query.shape[-1] <= 256
        sizes.append(query.shape[-1])
        outputs = []
        for piece in range(len(query_offsets) - 1):
            q = query[query_offsets[piece] : query_offsets[piece + 1]].transpose(0, 1)
            k, v = (
                each[key_offsets[piece] : key_offsets[piece + 1]].transpose(0, 1) for each in (key, value)
            )
            seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
            seen = seen.tril(k.shape[1] - q.shape[1] if corner == "lower right" else 0)
            outputs.append(F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1)

    def with_flag(query, key, *others, enable_gqa=False, **options):
        assert enable_gqa or query.shape[1] == key.shape[1]
        return kernel(query, key, *others, **options)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", with_flag if gqa_flag else kernel)
    return sizes


@pytest.mark.parametrize("gqa_flag", [True, False], ids=["torch 2.13", "torch 2.11"])
@pytest.mark.parametrize("corner", ["lower right", "upper left"])
def test_flash_attention_is_taken_only_if_it_agrees(monkeypatch, corner, gqa_flag):
    """Its causal mask must end at the last key."""
    plain_flash_attention(monkeypatch, corner, gqa_flag)
    problem = trials.varlen_problem(torch.device("cpu"), torch.float32, (4, 2, 16, 16))
    assert problem == (None if corner == "lower right" else "it disagrees with SDPA")


def test_only_the_layers_that_flash_attention_can_take_get_it(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 300, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_text", **sizes, **layers))
    stock, given = copy.deepcopy(model), plain_flash_attention(monkeypatch)
    paths, (note,) = trials.try_flash_attention(probe(model)[0], torch.device("cpu"), torch.float32)
    assert paths.varlen and "heads of size 512 use SDPA" in note
    given.clear()
    assert_matches_stock(model, stock, paths)
    assert set(given) == {256}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_flash_attention_matches_sdpa():
    assert trials.varlen_problem(torch.device("cuda"), torch.float16, (4, 2, 64, 64)) is None


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.lists(st.integers(1, 16), min_size=1, max_size=4), min_size=1, max_size=9),
    ranks=st.integers(1, 5),
    packed=st.booleans(),
    per_pass=st.sampled_from([None, 1, 2]),
)
def test_ranks_share_every_target_once_in_equally_many_passes(rows, ranks, packed, per_pass):
    batch, limit = make_batch(rows), 64 * (per_pass or 1)
    by_rank = [Splitter(World(rank, ranks), packed, limit, per_pass).split(batch) for rank in range(ranks)]
    assert len({len(micro_batches) for micro_batches in by_rank}) == 1 and by_rank[0]
    real = [each for micro_batches in by_rank for each in micro_batches if not each.idle]
    assert all(each.input_ids.numel() <= limit for each in real)
    seen = [
        triple
        for each in real
        for triple in zip(
            each.input_ids.flatten()[each.predictors].tolist(),
            each.targets.tolist(),
            batch.piece_sources[each.owners.numpy()].tolist(),
            strict=True,
        )
    ]
    sources = np.repeat(batch.sources, batch.pieces_per_row)
    expected = [
        (ids[at - 1], ids[at], source)
        for (ids, supervised), source in zip(pieces_of(batch), sources, strict=True)
        for at in np.flatnonzero(supervised)
    ]
    assert sorted(seen) == sorted(expected)
