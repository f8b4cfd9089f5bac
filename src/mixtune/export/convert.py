"""The work of `task=export`, in a process of its own: read a model, write it anew, and check the result."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.config.inference import Inference
from mixtune.config.objective import ModelClass, ObjectiveConfig
from mixtune.config.tasks import QUANTIZED
from mixtune.config.training import Adapter
from mixtune.data.tokenizer import CUSTOM_FILE, Tokenizer, load_tokenizer
from mixtune.errors import JobFailed, UserError
from mixtune.export import card, hf, place
from mixtune.export.check import ExportCheck
from mixtune.imports import hide_deepspeed
from mixtune.models import llama_cpp, load, locate, precision
from mixtune.models.selftest import Mismatch, SelfTest, logits_of
from mixtune.runs.folder import RunFolder

# A model's folder may also hold its data, which must not be pushed with it.
_COPIED = (
    *("tokenizer*", "*tokens*.json", "vocab.*", "target_vocab.json", "merges.txt", "*.model", "*.spm"),
    *("*.tiktoken", "chat_template.*", "tokenization_*.py", "LICENSE*", "NOTICE*"),
    *(CUSTOM_FILE, *hf.PROCESSOR_FILES),
)


def main(job: place.ExportJob) -> float:
    """Returns how far the export's predictions are from the model's, in nats a token."""
    return (_to_gguf if job.export.format == "gguf" else _to_hf)(job, *_opened(job))


def rehearse(job: place.ExportJob) -> None:
    _needs_converter(*_opened(job))


def _opened(job: place.ExportJob) -> tuple[load.Spec, Tokenizer]:
    hide_deepspeed()
    info = locate.locate(job.model.name, job.model.revision, "export.model")
    spec = load.Spec(job.model, Adapter(), 0, 1, ObjectiveConfig.for_model(info.model_class))
    return spec, load_tokenizer(job.model, info.name if info.has_tokenizer else info.weights)


def _loaded(spec: load.Spec, tokenizer: Tokenizer) -> tuple[Any, Any, ExportCheck]:
    model, is_whole = load.load(spec, 0)
    if not is_whole:
        raise UserError(
            f"export.model: {spec.model.name} lacks some of the weights of a {type(model).__name__}."
        )
    info = load.locate(spec.model)
    try:
        if not info.adapter and (test := SelfTest.read(info.name, info.commit)):
            test.check_model(model)
    except Mismatch as error:
        raise UserError(f"export.model: cannot export {spec.model.name}: {error}") from None
    generation = hf.generation_config(spec.model, model, tokenizer, []) if model.can_generate() else None
    return model, generation, ExportCheck(model, tokenizer, spec)


def _to_hf(job: place.ExportJob, spec: load.Spec, tokenizer: Tokenizer) -> float:
    name = job.export.dtype
    model, generation, reference = _loaded(spec, tokenizer)
    if (kl := precision.rounding_error(model, reference.ids, name)) > precision.HARMLESS:
        console.notice(f"running this model in {name} adds about {kl:.2f} to its loss. Have it run in fp32.")
    hf.cast(model, precision.DTYPES[name])
    with hf.writing(job.path) as scratch:
        hf.save_model(model, generation, scratch, load.locate(spec.model))
        del model
        _copy_the_rest(load.locate(spec.model), scratch)
        written, ids = spec.of_export(scratch), reference.ids.tolist()
        model = load.load(written, 0)[0]
        error = reference.check(model, name, load_tokenizer(written.model))
        SelfTest.of(ids, logits_of(model, ids)).write(scratch)
        (scratch / place.CARD).write_text(card.write(job, error), encoding="utf-8")
        place.write_record(scratch)
    return error


def _copy_the_rest(info: locate.ModelInfo, folder: Path) -> None:
    """The tokenizer, the templates and the like, byte for byte."""
    source = locate.download(info.weights, info.commit)
    if info.adapter and info.has_tokenizer:
        hf.copy(hf.PROCESSOR_FILES, str(source), None, folder)
        source = Path(info.adapter)
    for file in locate.model_files(source):
        if any(map(file.match, _COPIED)):
            shutil.copyfile(file, folder / file.name)
    if (templates := source / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name)


def _needs_converter(spec: load.Spec, tokenizer: Tokenizer) -> bool:
    from mixtune.export import gguf

    if spec.objective.model is not ModelClass.DECODER:
        raise UserError(f"export.format=gguf is for causal language models, and {spec.model.name} is none.")
    if unwritten := gguf.unwritten(load.load_architecture(spec), tokenizer):
        for program in (llama_cpp.CONVERTER, llama_cpp.QUANTIZE, llama_cpp.SERVER):
            llama_cpp.require(program, f"export.format=gguf for {unwritten}")
    return bool(unwritten)


def _to_gguf(job: place.ExportJob, spec: load.Spec, tokenizer: Tokenizer) -> float:
    from mixtune.export import gguf
    from mixtune.export.gguf import ollama, tools

    path, needs_converter = job.path, _needs_converter(spec, tokenizer)
    is_quantized = job.export.dtype in QUANTIZED
    dtype = "bf16" if is_quantized else job.export.dtype
    model, generation, reference = _loaded(spec, tokenizer)
    ends, architecture = generation.eos_token_id, model.config
    stop_ids = ends if isinstance(ends, list) else [ends]
    scored = RunFolder(job.run).read_config().inference if job.run else Inference.of()
    modelfile = ollama.modelfile(tokenizer, stop_ids, path.name, scored)
    with (
        hf.writing(path) as scratch,
        tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as work,
    ):
        whole = Path(work, "whole.gguf")
        if needs_converter:
            info, stock = load.locate(spec.model), Path(work, "model")
            hf.save_model(model, generation, stock, info)
            del model
            _copy_the_rest(info, stock)
            tools.convert(stock, whole, dtype, path.stem, spec.model.trust_remote_code)
            shutil.rmtree(stock)
            error = tools.check(whole, reference, tokenizer)
        else:
            gguf.write(model, tokenizer, stop_ids, dtype, whole, path.stem)
            del model
            error = reference.check(gguf.read(whole, architecture), dtype)
        if is_quantized or needs_converter:
            tools.quantize(whole, scratch, job.export.dtype if is_quantized else "copy")
        else:
            whole.rename(scratch)
        if is_quantized and not math.isfinite(error := tools.divergence(scratch, reference)):
            raise JobFailed(
                f"in {job.export.dtype} the model's output is not finite, so nothing was written."
            )
    if error > precision.HARMLESS:
        console.notice(f"{job.export.dtype} changes this model's answers. Score it: inference.model={path}")
    files.write_text(place.beside(path)[place.MODELFILE], modelfile)
    files.write_text(place.beside(path)[place.CARD], card.write(job, error))
    return error
