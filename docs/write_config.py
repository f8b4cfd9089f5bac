"""Print config.md, from the schema. `make docs` runs this."""

import re

from mixtune.config import advice, reference
from mixtune.config.compose import CONF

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
    lines += [
        f"| `{group}` | `{'`, `'.join(options)}` |" for group, options in reference.groups([CONF]).items()
    ]
    sections = reference.key_sections()
    of_sources = {field.name for dotted, field in sections["mixture"].items() if "<name>" in dotted}
    for section, fields in sections.items():
        lines += ["", f"## {section}", ""]
        if section == "mixture":
            note = "`mixture.score` takes the keys of `inference.data`, and fills it if that has no location."
            lines += [note, ""]
        if section == "inference":
            lines += ["`inference.data` also takes a source's keys for reading and templates.", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for dotted, field in fields.items():
            repeated = dotted.startswith("inference.data.") and field.name in of_sources
            if not repeated and not dotted.startswith("mixture.score."):
                meaning = reference.meaning_of(dotted, field).replace("|", "\\|")
                lines.append(f"| `{dotted}` | `{reference.default_of(field)}` | {meaning} |")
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
