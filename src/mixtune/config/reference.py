"""`--help`, made from the schema."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mixtune.config import keys, overrides
from mixtune.config.compose import CONF
from mixtune.config.parts import Part
from mixtune.config.schema import Config
from mixtune.errors import UserError, suggest

_USAGE = """\
mixtune fine-tunes a language model on a mixture of datasets, scores it and logs it to MLflow.

Usage: mixtune [group=option ...] [key=value ...] [flags]

  mixtune                                                  train and score the built-in sample
  mixtune mixture=file mixture.sources.data.path=my.jsonl  train on one file
  mixtune --config-dir conf mixture=mine task=plan         preview conf/mixture/mine.yaml
  mixtune ... model.name=HUB_ID_OR_FOLDER                  start from any other model
  mixtune ... inference.data.path=test.jsonl               score the result; see --help inference
  mixtune --from DIR task=chat                             talk to a run's model
  mixtune --from DIR task=export export.format=gguf        write it for serving
  mixtune pipeline=align_sample                            fine-tune, align and export, in one command
  mixtune -m sampler=temperature sampler.alpha=0.3,0.5,1   sweep
  mixtune ... hydra.run.dir=DIR                            name the run folder, or continue it

Groups (default first):
{groups}

Common keys:
{common}

Flags:
  --config-dir DIR  also take options from DIR/<group>/<option>.yaml
  --from DIR        start from that folder's config, and work in it unless hydra.run.dir is given
  -m, --multirun    run every combination of comma-separated values
  --cfg job         print the composed config and stop
  --help SECTION    list a section's keys: {sections}
  --version         print the version"""
_DEFAULTS = vars(Config())
_COMMON = ("train.epochs", "train.batch_size", "train.seq_len", "train.lr", "backend.processes")


def groups(folders: Sequence[Path]) -> dict[str, list[str]]:
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())["defaults"]
    chosen = [pair for entry in defaults if isinstance(entry, dict) for pair in entry.items()]
    return {
        group: [default, *(option for option in overrides.options(group, folders) if option != default)]
        for group, default in chosen
        if "hydra" not in group
    }


def key_sections() -> dict[str, dict[str, dataclasses.Field[Any]]]:
    sections: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for dotted, field in keys.declared(Config):
        if field.name not in ("kind", "task"):
            sections.setdefault(dotted.split(".")[0] if "." in dotted else "general", {})[dotted] = field
    return sections


def default_of(field: dataclasses.Field[Any]) -> str:
    value = keys.default(field)
    return value if isinstance(value, str) and value else json.dumps(value)


def _readers(dotted: str, field: dataclasses.Field[Any]) -> Sequence[str]:
    """The options of its group that read a key, unless all do."""
    section = _DEFAULTS.get(dotted.rpartition(".")[0])
    if not isinstance(section, Part):
        return keys.rules(field).used_by
    readers = [
        kind
        for kind, option in section.options().items()
        if field.name in option.__dataclass_fields__.keys() - set(option.ignores)
    ]
    return readers if len(readers) < len(section.options()) else ()


def meaning_of(dotted: str, field: dataclasses.Field[Any]) -> str:
    rules = keys.rules(field)
    choices = f" One of: {', '.join(map(str, rules.choices))}." if rules.choices else ""
    if rules.chosen and "nset" not in rules.help:
        choices += " Chosen if unset."
    readers = _readers(dotted, field)
    return rules.help + choices + (f" Read by: {', '.join(readers)}." if readers else "")


def _lines(fields: dict[str, dataclasses.Field[Any]]) -> str:
    names = {
        f"  {dotted}={default_of(field)}  ": meaning_of(dotted, field) for dotted, field in fields.items()
    }
    width = max(map(len, names))
    return "\n".join(
        textwrap.fill(meaning, 118, initial_indent=name.ljust(width), subsequent_indent=" " * width)
        for name, meaning in names.items()
    )


def help_text(section: str, folders: Sequence[Path]) -> str:
    sections = key_sections()
    if section and "=" not in section:
        if section not in sections:
            raise UserError(f"there is no section '{section}'. {suggest(section, sections)}")
        return _lines(sections[section])
    fields = dict(keys.declared(Config))
    listed = [f"  {group:<13} {', '.join(options)}" for group, options in groups(folders).items()]
    return _USAGE.format(
        groups="\n".join(listed),
        common=_lines({dotted: fields[dotted] for dotted in _COMMON}),
        sections=textwrap.fill(", ".join(sections), 70, subsequent_indent=" " * 20),
    )
