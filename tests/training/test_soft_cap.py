"""Some versions of transformers choose an attention for Gemma 2 that leaves out its soft cap."""

import torch
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import logits
from transformers import AutoModelForCausalLM

from mixtune.config.training import Adapter, Model
from mixtune.generation.native.core import load_model
from mixtune.models import load


def test_training_and_inference_keep_the_cap(tmp_path):
    make_tiny_model(tmp_path, "gemma2", **TINY_ARCHITECTURES["gemma2"] | {"attn_logit_softcapping": 0.1})
    capped, uncapped = (
        logits(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager", **changes))
        for changes in ({}, {"attn_logit_softcapping": None})
    )
    assert not torch.allclose(capped, uncapped, atol=1e-2)
    spec = load.Spec(Model(name=str(tmp_path)), Adapter(), seed=0, seq_len=64)
    empty = load.build(spec, 0, empty_init=True)
    empty.load_state_dict(load.build(spec, 0).state_dict())
    for model in (load.build(spec, 0), empty, load_model(tmp_path, "fp32", "cpu")):
        torch.testing.assert_close(logits(model), capped)
