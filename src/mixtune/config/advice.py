"""What to tell someone who gives a key or a flag that mixtune does not have."""

import difflib
import re
import shlex

from mixtune.config import keys
from mixtune.config.schema import Config

_SOURCE = "mixture.sources.<name>"

# The names that transformers, TRL and axolotl have for a key of ours, which takes the same values.
SAME_AS = {
    "model.name": "model_name_or_path model_name base_model lora_model_dir",
    "model.revision": "model_revision revision_of_model",
    "model.tokenizer.name": "tokenizer_name tokenizer_config",
    "model.chat_template": "chat_template_path chat_template_jinja",
    "model.chat_template_args": "chat_template_kwargs",
    "adapter.rank": "lora_r lora_rank r",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.targets": "lora_target_modules target_modules",
    "adapter.dora": "use_dora peft_use_dora",
    "adapter.rslora": "use_rslora peft_use_rslora",
    "model.add_tokens": "tokens",
    "optimizer.eps": "adam_epsilon",
    "train.decay": "num_decay_steps",
    "train.patience": "early_stopping_patience",
    "export.hub": "hub_model_id",
    "export.private": "hub_private_repo",
    "train.lr": "learning_rate",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_steps",
    "train.seq_len": "max_length max_seq_length sequence_len",
    "train.packing": "sample_packing",
    "train.schedule": "lr_scheduler_type lr_scheduler",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.compile": "torch_compile",
    "train.eval_every": "eval_steps",
    "train.checkpoint_every": "save_steps",
    "train.keep_last": "save_total_limit",
    "seed": "data_seed",
    "cache_dir": "dataset_prepared_path",
    "hydra.run.dir": "output_dir",
    "backend.processes": "num_processes nproc_per_node num_gpus",
    "tokenization.workers": "dataset_num_proc dataset_processes",
    "tracking.experiment": "project mlflow_experiment_name",
    "tracking.uri": "mlflow_tracking_uri",
    f"{_SOURCE}.hub": "dataset_name",
    f"{_SOURCE}.path": "data_files",
    f"{_SOURCE}.config": "dataset_config",
    f"{_SOURCE}.split": "dataset_train_split",
    f"{_SOURCE}.eval_split": "dataset_test_split",
    f"{_SOURCE}.streaming": "dataset_streaming",
    f"{_SOURCE}.holdout": "val_set_size",
    f"{_SOURCE}.eval_path": "test_datasets",
}
# Their keys that need more than another name.
INSTEAD = {
    "gradient_accumulation_steps": "Set train.batch_size to the rows of a whole step, over all ranks. "
    "Gradients accumulate over micro-batches of train.micro_batch_size rows.",
    "per_device_train_batch_size": "Did you mean 'train.micro_batch_size'? The rows of a whole step, over "
    "all ranks, are train.batch_size.",
    "per_device_eval_batch_size eval_batch_size auto_find_batch_size": "train.micro_batch_size sets the rows "
    "per forward pass, and is chosen to fit when unset.",
    "bf16 fp16 tf32 dtype torch_dtype mixed_precision": "Set train.precision=bf16, fp16 or fp32.",
    "use_peft lora lora_target_linear": "Set adapter=lora, which adapts all linear layers by default.",
    "load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant": "Set adapter=lora, and "
    "model.quantize=nf4 or int8.",
    "optim": "Set optimizer=adamw, adamw_8bit or muon, or name any class in optimizer._target_.",
    "optim_args": "Set optimizer.args, beside optimizer._target_.",
    "adam_beta1 adam_beta2": "Set both in optimizer.betas, such as [0.9,0.95].",
    "lr_scheduler_kwargs cosine_min_lr_ratio": "Set train.min_lr to the last rate itself. For "
    "warmup_stable_decay, set train.schedule=wsd and train.decay.",
    "metric_for_best_model greater_is_better": "Set train.select_by, such as eval/loss, and if need be "
    "train.select_goal to min or max.",
    "predict_with_generate": "Set train.score_every, which scores the inference's records during training.",
    "fsdp fsdp_config fsdp_version": "Set backend=fsdp.",
    "deepspeed": "Set backend=deepspeed and backend.stage; further settings go in backend.deepspeed.",
    "eval_strategy evaluation_strategy evals_per_epoch do_eval": "Set train.eval_every, in steps.",
    "save_strategy saves_per_epoch": "Set train.checkpoint_every, in steps.",
    "load_best_model_at_end": "Set train.select=best.",
    "resume_from_checkpoint auto_resume_from_checkpoints": "A run continues when the same command is given "
    "the same hydra.run.dir.",
    "logging_steps logging_strategy": "Every step is logged.",
    "report_to run_name use_mlflow use_wandb wandb_project wandb_entity wandb_name": "Runs are logged to "
    "MLflow: see tracking.experiment and tracking.tags, or set tracking=none.",
    "attn_implementation flash_attention sdp_attention padding_free use_liger_kernel": "mixtune chooses the "
    "kernels itself, and never pads.",
    "assistant_only_loss completion_only_loss train_on_inputs": "Only the replies of a conversation are "
    f"trained on. To train on every token, set {_SOURCE}.text.",
    "dataset datasets train_file": f"Data goes in {_SOURCE}.path or {_SOURCE}.hub. For one file, set "
    "mixture=file and mixture.sources.data.path.",
    "dataset_text_field": f"Set {_SOURCE}.text to a template, such as '{{body}}'.",
    "push_to_hub": "After training, run task=export with export.hub.",
}
_SAME_AS = {name: ours for ours, names in SAME_AS.items() for name in names.split()}
_INSTEAD = {name: advice for names, advice in INSTEAD.items() for name in names.split()}


def _ours() -> list[str]:
    """Every key. Of those that share a name, the one that is most often meant comes first."""
    names = [dotted for dotted, _ in keys.declared(Config)]
    names += ["mixture.sources", "model.tokenizer", "inference.data", "inference.scoring"]
    first, last = ("train.", "model."), "objective."
    return sorted(names, key=lambda name: ("." in name, not name.startswith(first), name.startswith(last)))


def _same(name: str) -> str | None:
    """Our key that is, or that another tool calls, `name`."""
    ending = (dotted for dotted in _ours() if f".{dotted}".endswith(f".{name}"))
    return _SAME_AS.get(name) or next(ending, None)


def for_key(where: str, name: str, nearby: list[str]) -> str:
    """Advice on `name` in the section `where`, at or under which are the keys `nearby`."""
    if name == where:
        return f"A file in {where}/ holds what is under '{where}:', so remove that line from it."
    name = name.replace("-", "_")
    if match := next((key for key in nearby if where and key.endswith(f".{name}")), None):
        return f"Did you mean '{match}'?"
    if name in _INSTEAD:
        return _INSTEAD[name]
    siblings = [key.removeprefix(f"{where}.").partition(".")[0] for key in nearby]
    typos = [keys.join(where, key) for key in difflib.get_close_matches(name.lower(), siblings, 1, 0.75)]
    if match := _same(name) or next(iter(typos), None):
        return f"Did you mean '{match}'?"
    known = [*_SAME_AS, *_INSTEAD, *(dotted.rpartition(".")[2] for dotted in _ours())]
    for near in difflib.get_close_matches(name.lower(), known, 1, 0.85):
        return _INSTEAD.get(near) or f"Did you mean '{_same(near)}'?"
    section = where.partition(".")[0]
    return f"mixtune --help {section} lists the keys." if section else "mixtune --help lists the sections."


def for_flag(flag: str, value: str | None, flags: list[str], groups: list[str]) -> str:
    """Advice on a flag that is none of `flags`. `value` is the word that came with it."""
    name = flag.lstrip("-").replace("-", "_")
    if name in ("config", "config_name", "config_path", "config_file", "cn", "cp"):
        return "Put your YAML file in DIR/experiment/, and give --config-dir DIR experiment=NAME."
    if key := name if name in groups or name.startswith("hydra.") else _same(name):
        override = f"{key}={value or 'VALUE'}"
        return f"Config keys take no dashes: write {shlex.quote(override)}"
    for near in difflib.get_close_matches(flag.replace("_", "-"), flags, 1, 0.8):
        return f"Did you mean '{near}'?"
    section, _, last = name.rpartition(".")
    nearby = [dotted for dotted in _ours() if re.match(rf"{re.escape(section)}\b", dotted)]
    return f"Config keys take no dashes, as in train.lr=1e-4. {for_key(section, last, nearby)}"
