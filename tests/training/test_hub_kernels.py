"""No code comes from the hub unless model.trust_remote_code asks for it."""

import json
import shutil

import kernels
import pytest
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels as library

from mixtune.config.compose import compose
from mixtune.generation.native.core import load_model
from mixtune.models import hub_kernels, load

LOADERS = {
    "training": lambda folder: load.build(load.Spec.of(compose([f"model.name={folder}"])), 0),
    "empty_init": lambda folder: load.build(
        load.Spec.of(compose([f"model.name={folder}"])), 0, empty_init=True
    ),
    "inference": lambda folder: load_model(folder, "fp32", "cpu"),
}


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The hub, as a list of what was asked of it."""
    asked = []
    for module, name in ((library, "get_kernel_hub"), (kernels, "get_kernel"), (hub_kernels, "_fetch")):
        monkeypatch.setattr(module, name, lambda kernel, **_: asked.append(kernel))
    return asked


def test_transformers_still_uses_them_by_default(tiny_model):
    assert AutoModelForCausalLM.from_pretrained(tiny_model).use_kernels


@pytest.mark.parametrize("loader", LOADERS)
def test_a_kernel_that_the_config_names_is_passed_over(tiny_model, tmp_path, fetched, loader):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "some/kernel"}))
    model = LOADERS[loader](config.parent)
    assert model.config._attn_implementation == "sdpa" and not model.use_kernels
    for fetch in (library.get_kernel, kernels.get_kernel):  # bitsandbytes calls the second.
        with pytest.raises(ValueError, match="other/kernel from the hub, which needs trust_remote_code"):
            fetch("other/kernel")
    assert not fetched


def test_a_trusted_model_may_fetch(tiny_model, fetched):
    load.build(load.Spec.of(compose([f"model.name={tiny_model}", "model.trust_remote_code=true"])), 0)
    library.get_kernel("other/kernel")
    kernels.get_kernel("third/kernel")
    assert fetched == ["other/kernel", "third/kernel"]
