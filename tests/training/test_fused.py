"""The fused forward passes against the modules that they replace."""

import copy
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from support import TINY_ARCHITECTURES, make_tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from mixtune.config.compose import compose
from mixtune.models import compiler, fused, lazy, load, precision, trials
from mixtune.models.fused import norms
from mixtune.models.trials import FastPaths
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.objectives.micro_batches import from_pieces


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, torch.nn.RMSNorm])
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_values_and_gradients_are_the_modules_own(kind, size):
    torch.manual_seed(0)
    stock = kind(24, 1e-5)
    torch.nn.init.normal_(stock.weight)
    ours = copy.deepcopy(stock)
    assert norms.fuse(ours, torch.float32)
    # As a query's heads arrive: four dimensions, and not contiguous.
    inputs = (size * torch.randn(1, 5, 3, 24)).transpose(1, 2).requires_grad_()
    upstream, results = torch.randn(1, 3, 5, 24), []
    for module in (ours, stock):
        output = module(inputs)
        of_inputs, of_weight = torch.autograd.grad(output, [inputs, module.weight], upstream)
        results.append([output, size * of_inputs, of_weight])
    torch.testing.assert_close(*results)


def test_an_overflow_is_not_hidden():
    norm = LlamaRMSNorm(8)
    norms.fuse(norm, torch.float32)
    assert norm(torch.full((1, 2, 8), 1e30)).isnan().all()


def test_a_norm_that_computes_something_else_is_left_alone():
    class CentredRMSNorm(LlamaRMSNorm):
        def forward(self, inputs):
            return super().forward(inputs - inputs.mean(-1, keepdim=True))

    class LateEpsilonRMSNorm(LlamaRMSNorm):
        def forward(self, inputs):
            return self.weight * inputs / (inputs.square().mean(-1, keepdim=True).sqrt() + 1e-6)

    class GatedRMSNorm(LlamaRMSNorm):
        def forward(self, inputs, gate=1):
            return super().forward(inputs * gate)

    odd = [CentredRMSNorm(8), LateEpsilonRMSNorm(8), GatedRMSNorm(8), torch.nn.LayerNorm(8, bias=False)]
    names, (note,) = fused.apply(torch.nn.ModuleList(odd), torch.float32)
    assert not names and "not fused in CentredRMSNorm, GatedRMSNorm, LateEpsilonRMSNorm," in note


@pytest.mark.parametrize("empty_init", [False, True])
def test_every_rank_fuses_and_stays_fused(tiny_model, empty_init):
    model = load.build(load.Spec.of(compose([f"model.name={tiny_model}"])), 0, empty_init=empty_init)
    assert fused.apply(model, torch.bfloat16) == (["RMSNorm", "RoPE", "gated MLP"], [])
    model.train().eval().train()
    assert model.model.norm(torch.ones(1, 2, 32)).dtype is torch.bfloat16


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_layers_share_their_graphs_and_keep_the_gradients(tmp_path, checkpointed):
    make_tiny_model(tmp_path, "llama", **TINY_ARCHITECTURES["llama"] | {"num_hidden_layers": 10})
    ids, lengths = np.arange(5, 45), np.array([25, 15])
    batch = from_pieces(ids, ids > 0, np.array([0, 25]), lengths, lengths * 0, packed=True)
    graphs, gradients = [], []
    torch.compiler.reset()
    for compiled in (False, True):
        model = lazy.settle(load.build(load.Spec.of(compose([f"model.name={tmp_path}"])), 0))
        if checkpointed:
            load.enable_activation_checkpointing(model)
        if compiled:
            load.compile_layers(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        Objective(model, FastPaths(True, True), torch.float32, compiled)(batch)[0].backward()
        gradients.append([each.grad for each in model.parameters()])
    assert 3 <= len(graphs) <= 8
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


LLAMA = TINY_ARCHITECTURES["llama"] | {"head_dim": 8}
EXPERTS = LLAMA | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
ALL = ["RMSNorm", "RoPE", "gated MLP"]
IDS, LENGTHS = np.random.default_rng(0).integers(3, 300, 150), np.array([90, 60])


def tiny(kind, sizes=LLAMA, lora=None):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=300, pad_token_id=0, initializer_range=0.1, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    if lora is not None:
        settings = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
        peft.get_peft_model(model, peft.LoraConfig(**settings | lora))
    return model


def assert_as_stock(objective, stock, tolerance):
    """The loss and every gradient, against transformers in fp32 on each example alone."""
    starts = np.cumsum(LENGTHS) - LENGTHS
    loss = objective(from_pieces(IDS, IDS > 0, starts, LENGTHS, starts * 0, objective.paths.packed))[0]
    pieces = torch.from_numpy(IDS)[None].split(LENGTHS.tolist(), 1)
    expected = sum(stock(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in pieces)
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for (name, ours), theirs in zip(objective.model.named_parameters(), stock.parameters(), strict=True):
        if theirs.requires_grad:
            assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm() + 1e-5, name


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize(
    ("kind", "sizes", "lora", "names"),
    [
        ("qwen3", LLAMA, None, ALL),
        ("gemma3_text", LLAMA, None, ALL),
        ("qwen2", LLAMA, {}, [*ALL, "LoRA"]),
        ("llama", LLAMA, {"use_dora": True}, ALL),
        ("qwen3_moe", EXPERTS, None, ALL[:2]),
        ("phi3", LLAMA | {"partial_rotary_factor": 0.5, "eos_token_id": 1}, None, ALL[:2]),
        ("cohere", LLAMA, None, ["gated MLP"]),  # Its RoPE pairs neighbours.
    ],
)
def test_a_fused_model_has_the_stock_loss_and_gradients(kind, sizes, lora, names, dtype, tolerance):
    objective = Objective(tiny(kind, sizes, lora), FastPaths(True, True), dtype)
    assert objective.fused == names and len(objective.notes) == (kind in ("cohere", "qwen3_moe"))
    assert_as_stock(objective, tiny(kind, sizes, lora), tolerance)


def test_unpacked_checkpointed_and_with_torchs_own_norm():
    model = tiny("qwen3", lora={})
    load.enable_activation_checkpointing(model)
    objective = Objective(model, FastPaths(False, False, native_norm=True), torch.bfloat16)
    assert_as_stock(objective, tiny("qwen3", lora={}), 0.08)


def test_lora_keeps_its_dropout():
    outputs = []
    for fuse in (True, False):
        model = tiny("llama", lora={"lora_dropout": 0.5}).train()
        assert not fuse or "LoRA" in fused.apply(model, torch.float32)[0]
        torch.manual_seed(1)
        outputs.append(model(torch.from_numpy(IDS)[None]).logits)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_an_mlp_that_computes_something_else_is_left_alone():
    class ClampedMLP(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))

    class DroppingMLP(LlamaMLP):
        def forward(self, x):
            return torch.nn.functional.dropout(super().forward(x), 0.1, self.training)

    config, exact_gelu = (
        AutoConfig.for_model("llama", hidden_act=name, **LLAMA) for name in ("silu", "gelu")
    )
    odd = torch.nn.ModuleList([ClampedMLP(config), DroppingMLP(config), LlamaMLP(exact_gelu)]).eval()
    names, (note,) = fused.apply(odd, torch.float32)
    assert not names and "ClampedMLP, DroppingMLP, LlamaMLP" in note


class Products(TorchDispatchMode):
    """The types in which the experts multiply."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "grouped_mm" in function.__name__:
            self.dtypes |= {each.dtype for each in arguments[:2]}
        return function(*arguments, **options or {})


@pytest.mark.parametrize("lora", [None, {"r": 8, "target_modules": [], "target_parameters": ["down_proj"]}])
def test_experts_and_the_residual_stream_are_in_the_compute_precision(lora):
    model, streams = tiny("qwen3_moe", EXPERTS, lora), []
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: streams.append(output.dtype))
    objective = Objective(model, FastPaths(True, True), torch.bfloat16)
    with Products() as products:
        batch = from_pieces(IDS, IDS > 0, LENGTHS[:1] * 0, LENGTHS[:1], LENGTHS[:1] * 0, True)
        objective(batch)[0].backward()
    assert products.dtypes == set(streams) == {torch.bfloat16}
    assert {each.grad.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}


def test_a_residual_stream_that_would_overflow_stays_in_fp32():
    model, ids, paths = tiny("llama"), torch.from_numpy(IDS[:20]), FastPaths(True, True)
    assert trials.try_residual(paths, model, ids, "fp16") == (paths, [])
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.model.embed_tokens.weight.data[:, 0] = 1e5
    assert precision.rounding_error(model, ids, "fp16") < 1e-3
    paths, (note,) = trials.try_residual(paths, model, ids, "fp16")
    assert "stays in fp32" in note and not Objective(model, paths, torch.float16).narrow_residual


def test_a_run_has_the_same_losses_with_stock_layers_and_without_a_compiler(train, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("no C compiler")))
    curves, said = [], []
    for kernels in ("stock", "compiled"):
        curves.append(
            [line["loss"] for line in train(f"train.kernels={kernels}", name=kernels).metrics()[1:]]
        )
        said.append("".join(capsys.readouterr()))
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)
    assert "fused RoPE" not in said[0] and "fused RoPE" in said[1]
    assert "torch.compile fails here: no C compiler" in said[1] and "compiled kernels" not in said[1]


@pytest.fixture
def backend(monkeypatch):
    """Sets what stands in for Inductor, whose C++ would take a minute to build."""
    real = torch.compile

    def use(function):
        monkeypatch.setattr(
            torch, "compile", lambda formula, **options: real(formula, backend=function, **options)
        )

    compiler._compiled.cache_clear()
    yield use
    compiler._compiled.cache_clear()


def test_each_kernel_is_one_graph_for_any_number_of_tokens(backend):
    graphs = []
    backend(lambda graph, _: graphs.append(graph) or graph.forward)
    model = tiny("llama")
    load.enable_activation_checkpointing(model)
    objective = Objective(model, FastPaths(True, True, kernels="compiled"), torch.float32)
    assert_as_stock(objective, tiny("llama"), 1e-4)
    # Both ways: the norm, the MLP, and RoPE for queries and for keys. Then the loss.
    assert len(graphs) == 9 and list(objective.compiler.agrees.values()) == [True] * 9
    objective(from_pieces(IDS, IDS > 0, LENGTHS[:1] * 0, np.array([140]), LENGTHS[:1] * 0, True), 0.3)[
        0
    ].backward()
    assert len(graphs) == 9


@pytest.mark.parametrize("reason", ["its result differs", "no C compiler"])
def test_a_kernel_that_compiles_wrongly_or_not_at_all_runs_eagerly(backend, reason):
    def faulty(graph, _):
        if reason == "no C compiler":
            raise RuntimeError(reason)
        return lambda *inputs: [1.01 * each for each in graph(*inputs)]

    backend(faulty)
    notices, stock, inputs = [], LlamaRMSNorm(8), torch.randn(200, 8)
    ours = copy.deepcopy(stock)
    norms.fuse(ours, torch.float32, compiler.Compiler(notices.append))
    for _ in range(2):
        torch.testing.assert_close(ours(inputs), stock(inputs))
    assert len(notices) == 1 and "rms_norm runs uncompiled" in notices[0] and reason in notices[0]
