import random
from collections import Counter

import pytest
import torch
from engine_runs import STOP_IDS, likelihood, make_prompts, one_by_one, replies
from support import TINY_ARCHITECTURES, make_tiny_model

from mixtune.generation.native import cpu
from mixtune.generation.native.attention import DecodeStep, KVCache
from mixtune.generation.native.core import Engine, load_model
from mixtune.generation.native.decoding import Draft, advance
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models.attention import Scoring

LLAMA = TINY_ARCHITECTURES["llama"]


@pytest.fixture(scope="module")
def llama(tiny_model):
    return load_model(str(tiny_model), "fp32", "cpu")


def record_passes(model, request):
    """The number of tokens in each forward pass from now on."""
    passes = []
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passes.append(ids[0].numel())
    )
    request.addfinalizer(hook.remove)
    return passes


@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_every_architecture_equals_stock_transformers(tiny_models, architecture):
    model = load_model(str(tiny_models(architecture)), "fp32", "cpu")
    notices = []
    engine = Engine(model, notice=notices.append)
    prompts = make_prompts(0, 10, shared=6, longest=14)
    settings = Settings(max_new_tokens=7, stop_ids=STOP_IDS)
    assert replies(engine, prompts, settings) == one_by_one(model, prompts, settings)

    prompts = make_prompts(1, 4, shared=6, choices=3)
    scored = replies(engine, prompts, settings)
    for prompt in prompts:
        expected = [likelihood(model, prompt, choice) for choice in prompt.choices]
        assert scored[prompt.id]["log_likelihoods"] == pytest.approx(expected, abs=1e-3)

    plain = architecture in ("phimoe", "bloom", "mamba", "lfm2")
    assert len(notices) == plain and all("plain" in notice for notice in notices)


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("phimoe", {"sliding_window": 8, "num_local_experts": 2}, "window of 8"),
        (
            "llama",
            {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
            "16",
        ),
    ],
)
def test_attention_that_the_fast_path_lacks_goes_the_plain_way(tmp_path, architecture, settings, reason):
    make_tiny_model(tmp_path, architecture, **(LLAMA | settings))
    model, notices = load_model(str(tmp_path), "fp32", "cpu"), []
    prompts, settings = make_prompts(0, 6, shared=4, longest=20), Settings(4, STOP_IDS)
    assert replies(Engine(model, notice=notices.append), prompts, settings) == one_by_one(
        model, prompts, settings
    )
    assert reason in notices[0]


def test_the_trial_catches_a_model_that_mixes_tokens_outside_attention(llama, request):
    hook = llama.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    request.addfinalizer(hook.remove)
    notices = []
    assert Engine(llama, notice=notices.append).fast_length == 0
    assert "other logits" in notices[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_decoding_under_a_prefix_bears_scores_beyond_half_precision(dtype):
    """As in pythia-70m, queries and keys share a large part, which softmax ignores."""
    torch.manual_seed(0)
    query, keys, values = torch.randn(3, 4, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8)
    query[..., 0], keys[..., 0] = 512, 512
    keys[:, :, :6], values[:, :, :6] = keys[0, :, :6].clone(), values[0, :, :6].clone()
    query, keys, values = (each.to(dtype) for each in (query, keys, values))
    step = DecodeStep([(keys[0, :, :6], values[0, :, :6])], [0, 0, 0], query.device, KVCache(3, 1))
    ours = step.attend(query, keys[:, :, 6], values[:, :, 6], Scoring(0.5))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query[:, :, None].double(), keys.double(), values.double(), scale=0.5, enable_gqa=True
    )
    torch.testing.assert_close(ours.double(), expected[:, :, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_no_path_decodes_with_cudnn(tiny_models, architecture):
    model, allowed = load_model(str(tiny_models(architecture)), "fp32", "cpu"), []
    engine = Engine(model, notice=lambda text: None)
    model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    replies(engine, make_prompts(0, 2, shared=6), Settings(3, []))
    replies(engine, make_prompts(0, 2, shared=6, choices=2), Settings(3, []))
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("seed", range(8))
def test_replies_do_not_depend_on_the_batching(llama, seed):
    rng = random.Random(seed)
    prompts = make_prompts(seed, rng.randint(1, 24), rng.choice([0, 1, 25]), [1, 8, 90, 450][seed % 4])
    prompts.append(Prompt(99, prompts[0].tokens))
    settings = Settings(rng.choice([1, 5, 12]), STOP_IDS)
    expected = one_by_one(llama, prompts, settings)
    for batch_tokens in (1, 150, 500, None):
        assert replies(Engine(llama, batch_tokens=batch_tokens), prompts, settings) == expected


def test_no_token_is_computed_twice_or_after_its_reply_ended(llama, request, monkeypatch):
    monkeypatch.setattr(cpu, "whole_tiles", lambda rows: rows)  # No filler.
    engine, prompts = Engine(llama, batch_tokens=400), make_prompts(0, 40, shared=50)
    passes = record_passes(llama, request)
    found = replies(engine, prompts, Settings(20, STOP_IDS))
    assert len({len(reply["tokens"]) for reply in found.values()}) > 5
    steps = sum(len(reply["tokens"]) - (reply["finish"] == "length") for reply in found.values())
    assert sum(passes) == 50 + sum(len(prompt.tokens) - 50 for prompt in prompts) + steps
    assert max(passes) <= 400


def fail_when(model, request, condition, error):
    def hook(_, arguments):
        if condition(arguments[0]):
            raise error

    request.addfinalizer(model.get_input_embeddings().register_forward_pre_hook(hook).remove)


@pytest.mark.parametrize("choices", [0, 2])
def test_running_out_of_memory_shrinks_the_batch_and_costs_only_a_prompt_that_never_fits(
    llama, request, choices
):
    prompts, settings, notices = make_prompts(0, 30, shared=0, choices=choices), Settings(5, STOP_IDS), []
    expected = replies(Engine(llama), prompts, settings)
    engine = Engine(llama, notice=notices.append)
    fail_when(llama, request, lambda ids: ids.numel() > 100, torch.OutOfMemoryError())
    found = replies(engine, [*prompts, Prompt(99, [5] * 200, prompts[0].choices)], settings)
    assert "out of memory" in found.pop(99)["error"]
    for id, reply in expected.items():
        assert all(found[id][name] == pytest.approx(value, abs=1e-3) for name, value in reply.items())
    assert 40 < engine.batch_tokens < 200 and "batch_tokens" in notices[0]


def test_other_errors_are_not_taken_for_a_lack_of_memory(llama, request):
    engine = Engine(llama)
    fail_when(llama, request, lambda ids: True, RuntimeError("device-side assert"))
    with pytest.raises(RuntimeError, match="device-side"):
        replies(engine, make_prompts(0, 2, 0), Settings())


def test_a_bad_prompt_costs_no_other(llama, request):
    prompts, settings = make_prompts(0, 12, shared=0, longest=9), Settings(12, STOP_IDS)
    expected = one_by_one(llama, prompts, settings)
    # Few slots, so that later prompts reuse the one that held NaN.
    engine = Engine(llama, batch_tokens=70)
    hook = llama.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: output.masked_fill((ids[0] == 1)[..., None], torch.nan)
    )
    request.addfinalizer(hook.remove)
    found = replies(engine, [Prompt(20, [1] * 11), Prompt(21, []), Prompt(22, [384]), *prompts], settings)
    assert "not finite" in found.pop(20)["error"]
    assert "no tokens" in found.pop(21)["error"]
    assert "vocabulary" in found.pop(22)["error"]
    assert found == expected


def test_a_stop_string_ends_a_reply_even_across_tokens(llama):
    def decode(tokens):
        return "".join(f"{token}," for token in tokens)

    prompts = make_prompts(0, 1, shared=5)
    whole = replies(Engine(llama), prompts, Settings(12))[0]["tokens"]
    stop = decode(whole[3:6])[1:-1]
    assert replies(Engine(llama, decode), prompts, Settings(12, stop=[stop]))[0] == {
        "tokens": whole[:6],
        "finish": "stop",
    }


def test_a_sample_depends_on_the_seed_and_the_id_but_not_on_the_batch_or_the_path(llama):
    prompts = [Prompt(id, [5, 6, 7]) for id in range(6)]
    settings = Settings(8, temperature=1.0, top_p=0.9)
    together = replies(Engine(llama), prompts, settings)
    assert len({tuple(reply["tokens"]) for reply in together.values()}) == 6
    assert replies(Engine(llama), prompts[4:5], settings)[4] == together[4]
    plain = Engine(llama, notice=lambda _: None)
    plain.fast_length = 0
    assert replies(plain, prompts, settings) == together
    assert replies(Engine(llama), prompts, Settings(8, temperature=1.0, top_p=0.9, seed=1)) != together


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (1, 0.8, [0, 2 / 3, 1 / 3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1e-9, 1, [0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(temperature, top_p, expected):
    settings = Settings(temperature=temperature, top_p=top_p)
    drafts = [Draft(Prompt(id, [1]), settings, None) for id in range(4000)]
    counts = Counter(advance(drafts, torch.tensor([0.1, 0.6, 0.3]).log().expand(4000, 3), settings))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)


def test_samples_of_a_large_vocabulary_follow_it_and_survive_rounding():
    def drawn(logits):
        drafts = [Draft(Prompt(id, [1]), settings, None) for id in range(8000)]
        return torch.tensor(advance(drafts, logits.expand(8000, -1), settings))

    settings, logits = Settings(temperature=1.0), torch.randn(700, generator=torch.manual_seed(0)) / 2
    counts, odds = drawn(logits).bincount(minlength=700), logits.double().softmax(0)
    assert ((counts - 8000 * odds) ** 2 / (8000 * odds)).sum() < 789  # 99% of chi-squared, at 699 degrees.
    assert (drawn(logits) != drawn(logits.bfloat16())).float().mean() < 0.005


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_takes_the_fast_path(tiny_model, llama, precision):
    engine = Engine(load_model(str(tiny_model), precision, "cpu"), notice=pytest.fail)
    prompts, settings = make_prompts(0, 20, shared=8), Settings(2)
    exact, rounded = replies(Engine(llama), prompts, settings), replies(engine, prompts, settings)
    assert sum(exact[id] == rounded[id] for id in exact) >= 14


@pytest.mark.parametrize("shared", [0, 6])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"attention_bias": True}),
        ("gemma2", {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_a_wide_and_uneven_batch_on_the_cpus_own_products(tmp_path, architecture, settings, shared):
    make_tiny_model(tmp_path, architecture, **LLAMA | settings)
    model, notices = load_model(str(tmp_path), "fp32", "cpu"), []
    prompts, settings = make_prompts(2, 19, shared=shared, longest=14), Settings(6, STOP_IDS)
    assert replies(Engine(model, notice=notices.append), prompts, settings) == one_by_one(
        model, prompts, settings
    )
    assert not notices and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("fast", [True, False])
def test_replies_have_the_models_log_probabilities(llama, fast):
    engine, prompts = Engine(llama), make_prompts(0, 12, shared=4, longest=14)
    engine.fast_length, engine._said_plain = engine.fast_length if fast else 0, True
    found = replies(engine, prompts, Settings(9, STOP_IDS, temperature=1.5, logprobs=True))
    assert {reply["finish"] for reply in found.values()} == {"stop", "length"}
    for prompt in prompts:
        reply = found[prompt.id]
        written = reply["tokens"] + ([] if reply["stop_token"] is None else [reply["stop_token"]])
        logits = llama(torch.tensor([prompt.tokens + written])).logits[0, len(prompt.tokens) - 1 : -1]
        stock = (logits / 1.5).log_softmax(-1)[range(len(written)), written]
        assert reply["logprobs"] == pytest.approx(stock.tolist(), abs=1e-4)


@pytest.mark.parametrize(("shared", "budget"), [(0, None), (6, None), (6, 90), (0, 20)])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_samples_of_one_prompt_read_it_once_and_are_those_of_the_plain_path(
    tmp_path, request, architecture, settings, shared, budget
):
    make_tiny_model(tmp_path, architecture, **LLAMA | settings)
    model, distinct = load_model(str(tmp_path), "fp32", "cpu"), make_prompts(3, 5, shared=shared, longest=14)
    prompts = [Prompt(10 * each.id + n, each.tokens) for each in distinct for n in range(2 + each.id)]
    engine, plain = Engine(model, batch_tokens=budget), Engine(model, notice=lambda _: None)
    plain.fast_length, settings = 0, Settings(9, STOP_IDS, temperature=0.8, logprobs=True)
    expected, passes = replies(plain, prompts, settings), record_passes(model, request)
    for id, reply in replies(engine, prompts, settings).items():
        assert reply == expected[id] | {"logprobs": pytest.approx(expected[id]["logprobs"], abs=1e-4)}
    once = [shared] * bool(shared) + [sum(len(each.tokens) - shared for each in distinct)]
    assert budget or (passes[: len(once)] == once and max(passes[len(once) :]) <= 32)
