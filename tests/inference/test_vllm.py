"""The real vLLM, as an engine and as a server. `make test-vllm` runs these, in an environment that has it."""

import contextlib
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.request

import checkpoint_layouts
import pytest
import reward_runs
from support import ROOT, make_tiny_model, read_jsonl, write_jsonl
from written_runs import wait_until

from mixtune.errors import UserError
from mixtune.generation import vllm
from mixtune.inference.targets.local import target as local
from mixtune.inference.targets.sagemaker.standin.service import BUCKET, ROLE, Container, StandIn

pytestmark = pytest.mark.skipif(not vllm.is_installed(), reason="`make test-vllm` installs vLLM")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """vLLM has kernels only for heads of usual sizes."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    make_tiny_model(folder, "llama", **sizes, num_key_value_heads=2, max_position_embeddings=512)
    return folder


@pytest.fixture(scope="module")
def engines():
    """A process can start only one vLLM, and that takes long."""
    return {}


@pytest.fixture
def one_engine(monkeypatch, workers, engines):
    load = local.load

    def kept(work, device, engine):
        if engine == "vllm" and not engines:
            engines[engine] = load(work, device, engine)
        return engines.get(engine) or load(work, device, engine)

    monkeypatch.setattr(local, "load", kept)


def test_the_engine(scoring, one_engine):
    settings = {"engine": "vllm"}
    scoring(
        **settings, json_schema=scoring.schema(), max_new_tokens=150, samples=2, temperature=1.0, name="json"
    )
    assert scoring.fitting("json") == 24

    scoring(**settings)
    expected = scoring.stock()
    assert scoring.outputs() == expected

    scoring(**settings, stop=[stop := expected[0][2:4]], name="stopped")
    assert scoring.outputs("stopped") == [each.partition(stop)[0] for each in expected]

    for name in ("once", "twice"):
        scoring(**settings, samples=2, temperature=2.0, name=name)
    assert scoring.lines("once") == scoring.lines("twice")
    assert all(len(set(line["outputs"])) == 2 for line in scoring.lines("once"))

    for engine in ("native", "vllm"):
        scoring(**settings | {"engine": engine}, choices=["Positive", "Negative", "Neither one"], name=engine)
    for ours, theirs in zip(scoring.lines("native"), scoring.lines("vllm"), strict=True):
        assert theirs["probabilities"] == pytest.approx(ours["probabilities"], rel=1e-2, abs=1e-9)


def test_an_adapter_that_it_would_apply_wrongly_is_refused(scoring, workers, adapter, tmp_path):
    file = shutil.copytree(adapter[0], tmp_path / "dora") / "adapter_config.json"
    file.write_text(file.read_text().replace('"use_dora": false', '"use_dora": true'))
    with pytest.raises(UserError, match="only plain LoRA"):
        scoring(engine="vllm", model=str(file.parent))
    with pytest.raises(UserError, match="cannot rate"):
        scoring(engine="vllm", model=str(adapter[0]), choices=["Positive", "Negative"])


def saved(ledger):
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)) as db,
    ):
        return db.execute("select count(*) from results").fetchone()[0]


def test_a_killed_job_on_smollm2_loses_nothing_and_gives_the_native_answers(mixtune, shared_data):
    job = [
        "task=infer",
        "model.name=HuggingFaceTB/SmolLM2-135M-Instruct",
        "tracking=none",
        "hydra.run.dir=out",
    ]
    job += [f"inference.data.path={shared_data}/gsm8k_test.jsonl", "inference.data.prompt='{question}'"]
    job += ["inference.data.max_examples=12", "inference.max_new_tokens=16", "inference.precision=fp32"]
    on_vllm = [*job, "inference.engine=vllm", "inference.vllm.max_num_seqs=4", "inference.max_length=512"]
    ledger = mixtune.folder / "out/inference/predictions.sqlite"
    with mixtune.start(*on_vllm) as process:
        wait_until(lambda: saved(ledger) or process.poll() is not None, 400)
        process.kill()
        output = process.communicate()[0]
    assert 0 < (done := saved(ledger) or 0) < 12, output
    assert f"{12 - done} of 12 records are still pending" in mixtune(*on_vllm)
    mixtune(*job, "inference.name=native")
    lines = read_jsonl(mixtune.folder / "out/predictions.jsonl")
    assert len(lines) == 12 and lines == read_jsonl(mixtune.folder / "out/native.jsonl")


def test_tensor_parallelism_with_an_adapter(scoring, adapter):
    scoring(tensor_parallel=2, model=str(adapter[0]))
    assert scoring.outputs() == scoring.stock(adapter[1]) != scoring.stock()


# On a CPU, vLLM has Qwen3.5's recurrent layers only in bf16.
@pytest.mark.parametrize(("layout", "precision"), [("qwen3_5", "bf16"), ("gemma3", "fp32")])
def test_a_multimodal_model_with_the_adapter_that_a_run_wrote(mixtune, tmp_path, layout, precision):
    usual = {"hidden_size": 128, "head_dim": 64}
    if layout == "qwen3_5":
        usual |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        usual |= {"rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}}
    base = checkpoint_layouts.write(layout, tmp_path / "base", **usual)
    job = [f"model.name={base}", "adapter=lora", "train.steps=40", "train.lr=1e-2", "mixture=file"]
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Say {n}", "completion": "work"} for n in range(4)])
    job += [f"mixture.sources.data.path={data}", f"inference.data.path={data}", "inference.max_new_tokens=1"]
    job += ["tracking=none", "hydra.run.dir=out"]
    mixtune(*job, "inference.engine=native", "inference.baseline=true")
    on_vllm = ["task=infer", "inference.engine=vllm", f"inference.precision={precision}"]
    assert "ERROR" not in mixtune(*job, *on_vllm, "inference.model=out/adapter", "inference.name=vllm")
    theirs, ours, before = (
        [line["output"] for line in read_jsonl(tmp_path / f"out/{name}.jsonl")]
        for name in ("vllm", "predictions", "predictions_before")
    )
    assert theirs == ours != before


@pytest.fixture(scope="module")
def port(tiny_model, tmp_path_factory):
    """Of `vllm serve`, on a model whose own settings would change its greedy answers."""
    from transformers import GenerationConfig

    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("served") / "model")
    GenerationConfig.from_pretrained(folder, repetition_penalty=0.3).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        folder,
        "--host",
        "127.0.0.1",
    ]
    command += [
        "--port",
        str(port),
        "--dtype",
        "float32",
        "--enforce-eager",
        "--kv-cache-memory-bytes",
        "256M",
    ]
    local_only = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, env=os.environ | local_only, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            wait_until(is_up, 400)
            yield port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def whole(outputs):
    """The server leaves out a last character that is cut in two."""
    return [output.rstrip("\ufffd") for output in outputs]


@pytest.mark.parametrize("send", ["messages", "text", "tokens"])
def test_its_server(scoring, port, send):
    settings = {"kind": "server", "url": f"http://127.0.0.1:{port}", "send": send}
    scoring(**settings)
    assert whole(scoring.outputs()) == whole(scoring.stock())
    scoring(
        **settings,
        json_schema=scoring.closed_schema(),
        max_new_tokens=400,
        samples=2,
        temperature=1.0,
        name="json",
    )
    assert scoring.fitting("json") > 12


def test_its_server_takes_the_requests_for_the_sagemaker_container(scoring, port):
    class Served(StandIn):
        def container(self, definition):
            running = Container.__new__(Container)
            running._port = port
            return contextlib.nullcontext(running)

    with Served() as aws:
        settings = {"kind": "sagemaker", "container": "vllm", "endpoint_url": aws.url, "poll_seconds": 0.1}
        settings |= {"s3_uri": f"s3://{BUCKET}/try", "role": ROLE, "instance_type": "ml.g5.xlarge"}
        scoring(**settings)
        assert whole(scoring.outputs()) == whole(scoring.stock())
        scoring(**settings, json_schema=scoring.closed_schema(), max_new_tokens=400, name="json")
        # The server allows any amount of white space, in which a random model often stays to the limit.
        assert scoring.fitting("json") and all(output[0] == "{" for output in scoring.outputs("json"))


@pytest.mark.parametrize("own", [[], ["adapter=lora", "backend=fsdp", "backend.processes=2"]])
def test_it_samples_for_a_training_with_the_current_weights(mixtune, tmp_path, own):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    make_tiny_model(tmp_path / "base", "llama", **sizes, tie_word_embeddings=not own)
    shutil.copy(ROOT / "tests/reward_functions.py", tmp_path)
    run = reward_runs.command(
        tmp_path, asks=reward_runs.prompts(tmp_path, reward=reward_runs.reward("by_ids"))
    )
    run += ["objective.engine=vllm", "objective.temperature=0.7", "objective.kl=0.01", "train.lr=1e-2", *own]
    run += [
        "model.name=base",
        "task=train",
        "tracking=none",
        "train.steps=3",
        "train.warmup=0",
        "train.precision=fp32",
    ]
    mixtune(*run, "objective.vllm.kv_cache_memory_bytes=50000000", "hydra.run.dir=run", fresh=True)
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    assert steps[-1]["kl/asks"] > 0.02 and max(step["logprob_gap/asks"] for step in steps) < 1e-3
