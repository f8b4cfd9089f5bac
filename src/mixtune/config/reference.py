"""`--help` and docs/config.md, both made from the schema. Run this module to print the latter."""

import dataclasses
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mixtune.config import advice, keys, overrides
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
  mixtune task=export hydra.run.dir=DIR export.format=gguf write a run's model for serving
  mixtune -m sampler=temperature sampler.alpha=0.3,0.5,1   sweep
  mixtune ... hydra.run.dir=DIR                            name the run folder, or continue it

Groups (default first):
{groups}

Common keys:
{common}

Flags:
  --config-dir DIR  also take options from DIR/<group>/<option>.yaml
  -m, --multirun    run every combination of comma-separated values
  --cfg job         print the composed config and stop
  --help SECTION    list a section's keys: {sections}
  --version         print the version"""
_DEFAULTS = vars(Config())
_COMMON = ("train.epochs", "train.batch_size", "train.seq_len", "train.lr", "backend.processes")


def _groups(folders: Sequence[Path]) -> dict[str, list[str]]:
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())["defaults"]
    chosen = [pair for entry in defaults if isinstance(entry, dict) for pair in entry.items()]
    return {
        group: [default, *(option for option in overrides.options(group, folders) if option != default)]
        for group, default in chosen
        if "hydra" not in group
    }


def _sections() -> dict[str, dict[str, dataclasses.Field[Any]]]:
    sections: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for dotted, field in keys.declared(Config):
        if field.name not in ("kind", "task"):
            sections.setdefault(dotted.split(".")[0] if "." in dotted else "general", {})[dotted] = field
    return sections


def _default(field: dataclasses.Field[Any]) -> str:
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


def _meaning(dotted: str, field: dataclasses.Field[Any]) -> str:
    rules = keys.rules(field)
    choices = f" One of: {', '.join(map(str, rules.choices))}." if rules.choices else ""
    if rules.chosen and "nset" not in rules.help:
        choices += " Chosen if unset."
    readers = _readers(dotted, field)
    return rules.help + choices + (f" Read by: {', '.join(readers)}." if readers else "")


def _lines(fields: dict[str, dataclasses.Field[Any]]) -> str:
    names = {f"  {dotted}={_default(field)}  ": _meaning(dotted, field) for dotted, field in fields.items()}
    width = max(map(len, names))
    return "\n".join(
        textwrap.fill(meaning, 118, initial_indent=name.ljust(width), subsequent_indent=" " * width)
        for name, meaning in names.items()
    )


def help_text(section: str, folders: Sequence[Path]) -> str:
    sections = _sections()
    if section and "=" not in section:
        if section not in sections:
            raise UserError(f"there is no section '{section}'. {suggest(section, sections)}")
        return _lines(sections[section])
    fields = dict(keys.declared(Config))
    groups = [f"  {group:<13} {', '.join(options)}" for group, options in _groups(folders).items()]
    return _USAGE.format(
        groups="\n".join(groups),
        common=_lines({dotted: fields[dotted] for dotted in _COMMON}),
        sections=textwrap.fill(", ".join(sections), 70, subsequent_indent=" " * 20),
    )


_INTRODUCTION = """\
# Config reference

`make docs` writes this page from the schema; `mixtune --help SECTION` prints the same keys.
[Running](running.md) explains overrides and your own YAML files. An option may set a key to another
value than the default shown here: `mixtune --cfg job` prints the result.

## Groups

| Group | Options (default first) |
|---|---|"""
_PORTING = """\
`weight_decay`, `max_grad_norm`, `min_lr`, `seed` and `beta` keep their names, under `train.` or
`objective.` where they have a section. Giving any key below prints its line.
[Training](training.md#coming-from-trl-or-axolotl) ports a whole one."""


def markdown() -> str:
    lines = [_INTRODUCTION]
    lines += [f"| `{group}` | `{'`, `'.join(options)}` |" for group, options in _groups([CONF]).items()]
    sections = _sections()
    of_sources = {field.name for dotted, field in sections["mixture"].items() if "<name>" in dotted}
    for section, fields in sections.items():
        lines += ["", f"## {section}", ""]
        if section == "mixture":
            note = "`mixture.score` takes the keys of `inference.data`, and stands in when that is unset."
            lines += [note, ""]
        if section == "inference":
            lines += ["`inference.data` also takes a source's keys for reading and templates.", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for dotted, field in fields.items():
            repeated = dotted.startswith("inference.data.") and field.name in of_sources
            if not repeated and not dotted.startswith("mixture.score."):
                meaning = _meaning(dotted, field).replace("|", "\\|")
                lines.append(f"| `{dotted}` | `{_default(field)}` | {meaning} |")
    return "\n".join([*lines, *_porting()])


def _porting() -> list[str]:
    def row(names: str, ours: str) -> str:
        return f"| `{'`, `'.join(names.split())}` | {ours} |"

    def plain(text: str) -> str:
        text = re.sub(r"Did you mean '(.*?)'\?", r"Set \1.", text)
        return re.sub(r"\b[a-z]+(\.[\w<>]+)+(=\w+)?|\b[a-z]+=\w+", r"`\g<0>`", text)

    lines = ["", "## Keys of TRL and axolotl", "", _PORTING, "", "| Theirs | Ours |", "|---|---|"]
    lines += [row(names, f"`{ours}`") for ours, names in sorted(advice.SAME_AS.items())]
    return lines + [row(names, plain(text)) for names, text in advice.INSTEAD.items()]


if __name__ == "__main__":
    print(markdown())
