"""SageMaker's handler, under a real install of the transformers that AWS's image has."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkpoint_layouts import stock_model
from support import absent

from mixtune.errors import UserError
from mixtune.inference.targets.sagemaker import api, archive

pytestmark = pytest.mark.slow

INSTALL = Path(sys.prefix, "transformers-image")
READ = ("llama", "qwen3_5", "gemma3", "gpt_oss_mxfp4")
MISREAD = ("olmo3", "qwen3_5_moe", "granitemoehybrid", "gemma4", "nemotron_h")
PROMPT = list(range(5, 25))
SAGEMAKER = ["inference.kind=sagemaker", "inference.dry_run=true", "inference.s3_uri=s3://bucket/try"]
SAGEMAKER += ["inference.role=arn:aws:iam::123456789012:role/Try", "inference.max_new_tokens=2"]
SCRIPT = f"""
import json, sys
sys.modules["kernels"] = None  # The version that is installed here is too new for that transformers.
import transformers, inference
answers = {{}}
for folder in sys.argv[1:]:
    request = {{"format_version": 1, "settings": {{"max_new_tokens": 3}}}}
    request["prompts"] = [{{"id": 0, "tokens": {PROMPT}}}]
    try:
        answer = inference.transform_fn(inference.model_fn(folder), json.dumps(request), "", "")
        answers[folder] = json.loads(answer)["replies"][0]["tokens"]
    except Exception:
        answers[folder] = None
known = [*transformers.CONFIG_MAPPING.keys()]
print(json.dumps([transformers.__version__, known, answers]))
"""


def write_code(folder):
    work = SimpleNamespace(inference=SimpleNamespace(container="handler"))
    for name, content in archive._code(work).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_it_gives_the_trained_models_outputs_or_stops(train, published, tmp_path):
    if not INSTALL.is_dir():
        absent(INSTALL)
    write_code(tmp_path)
    models = {
        name: train(f"model.name={published(name)}", "train.steps=1", name=name).model
        for name in READ + MISREAD
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, *models.values()],
        env=os.environ | {"PYTHONPATH": f"{INSTALL}:{tmp_path / 'code'}"},
    )
    version, known, answers = json.loads(printed.splitlines()[-1])
    assert version == api.IMAGE_TRANSFORMERS
    _, listed = Path(api.__file__).with_name("image_models.txt").read_text().split("\n", 1)
    assert {*listed.split()} <= {*known}
    assert [answers[str(models[name])] for name in MISREAD] == [None] * len(MISREAD)
    for name in READ:
        tokens = answers[str(models[name])]
        with torch.no_grad():
            logits = stock_model(models[name])(input_ids=torch.tensor([PROMPT + tokens])).logits
        assert logits[0, -4:-1].argmax(-1).tolist() == tokens, name


THROUGH_TOOLKIT = f"""
import json, sys
sys.modules["kernels"] = None
import transformers.file_utils
transformers.file_utils.is_tf_available = lambda: False  # The last published toolkit predates transformers 5.
from mms.context import Context, RequestProcessor
from mms.metrics.metrics_store import MetricsStore
from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService
context = Context("model", sys.argv[1], {{}}, 1, None, "1")
context.request_processor = [RequestProcessor({{"Content-Type": "application/json"}})]
context.metrics = MetricsStore({{0: "request"}}, "model")
prompts = [{{"id": at, "tokens": {PROMPT}[at:]}} for at in range(2)]
request = {{"format_version": 1, "settings": {{"max_new_tokens": 3}}, "prompts": prompts}}
print(*HuggingFaceHandlerService().handle([{{"body": json.dumps(request).encode()}}], context))
"""


def test_awss_inference_toolkit_finds_and_calls_it(tiny_model, tmp_path):
    if not (toolkits := Path(sys.prefix, "sagemaker-toolkits")).is_dir():
        absent(toolkits)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    write_code(model)
    env = os.environ | {"PYTHONPATH": f"{INSTALL}:{toolkits}", "SAGEMAKER_PROGRAM": "inference.py"}
    printed = subprocess.check_output([sys.executable, "-c", THROUGH_TOOLKIT, model], env=env)
    replies = json.loads(printed.splitlines()[-1])["replies"]
    assert [reply["id"] for reply in replies] == [0, 1]
    for reply in replies:
        prompt = torch.tensor([PROMPT[reply["id"] :]])
        assert reply["tokens"] == stock_model(model).generate(prompt, max_new_tokens=3)[0, -3:].tolist()


@pytest.mark.parametrize("layout", MISREAD)
@pytest.mark.parametrize("task", ["run", "infer"])
def test_what_it_would_misread_is_refused_first(train, published, tmp_path, layout, task):
    (data := tmp_path / "asked.jsonl").write_text('{"prompt": "Hello"}\n')
    keys = [f"model.name={published(layout)}", *SAGEMAKER, f"inference.data.path={data}"]
    with pytest.raises(UserError, match=f"transformers 5.5.3, which cannot read a {layout} model"):
        train(*keys, f"task={task}")
    assert not (tmp_path / "run/metrics.jsonl").exists()
    train(*keys, "task=infer", "inference.container=vllm", name="other")
