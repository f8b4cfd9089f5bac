"""The fused RMSNorm against the modules that it replaces."""

import copy

import numpy as np
import pytest
import torch
from support import TINY_ARCHITECTURES, make_tiny_model
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from mixtune.config.compose import compose
from mixtune.models import load, norms
from mixtune.models.trials import FastPaths
from mixtune.training.micro_batches import from_pieces
from mixtune.training.objectives.causal import Objective


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, torch.nn.RMSNorm])
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_values_and_gradients_are_the_modules_own(kind, size):
    torch.manual_seed(0)
    stock = kind(24, 1e-5)
    torch.nn.init.normal_(stock.weight)
    fused = copy.deepcopy(stock)
    assert norms.fuse(fused, torch.float32) == 1
    # As a query's heads arrive: four dimensions, and not contiguous.
    inputs = (size * torch.randn(1, 5, 3, 24)).transpose(1, 2).requires_grad_()
    upstream, results = torch.randn(1, 3, 5, 24), []
    for module in (fused, stock):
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
    assert norms.fuse(torch.nn.ModuleList(odd), torch.float32) == 0


@pytest.mark.parametrize("empty_init", [False, True])
def test_every_rank_fuses_and_stays_fused(tiny_model, empty_init):
    model = load.build(load.Spec.of(compose([f"model.name={tiny_model}"])), 0, empty_init=empty_init)
    assert norms.fuse(model, torch.bfloat16) == 5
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
        model = load.build(load.Spec.of(compose([f"model.name={tmp_path}"])), 0)
        if checkpointed:
            load.enable_activation_checkpointing(model)
        if compiled:
            load.compile_layers(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        Objective(model, FastPaths(True, True), torch.float32)(batch)[0].backward()
        gradients.append([each.grad for each in model.parameters()])
    assert 3 <= len(graphs) <= 8
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
