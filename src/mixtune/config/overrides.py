"""Check command-line overrides before Hydra writes them anywhere, and quote the text in them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.config.yaml_text import LABEL_KEYS, TEXT_KEYS, escape_dollars
from mixtune.errors import UserError, suggest
from mixtune.imports import require_extra
from mixtune.redaction import MASK, hide, is_credential, public

OF_A_STAGE = "pipeline.stages."  # Then come the stage's name and a key.
_LOCATIONS = ("path", "hub", "_target_")


def options(group: str, folders: Sequence[Path]) -> list[str]:
    roots = [folder / group for folder in folders]
    paths = (file.relative_to(root) for root in roots for file in root.rglob("*.yaml"))
    return sorted({str(file.with_suffix("")) for file in paths})


def groups(folders: Sequence[Path]) -> list[str]:
    return [group.name for folder in folders for group in folder.iterdir() if group.is_dir()]


def _secret_advice(key: str, value: str) -> str:
    """Where the secret is read from, going by the key that it was put in, or else by its shape."""
    name, is_url = key.lower().lstrip("-").replace("-", "_"), "://" in value
    if re.search(r"(^|[._])(transform_)?args\.", name):
        return "Have your function read it from an environment variable."
    if re.search(r"tracking|mlflow", name):
        if is_url:
            return "Put the whole URL in the environment variable MLFLOW_TRACKING_URI."
        return "Put it in the environment variable MLFLOW_TRACKING_TOKEN or MLFLOW_TRACKING_PASSWORD."
    if re.search(r"aws|s3|access_key|secret_key", name) or re.search(r"s3://|\bA[KS]IA", value):
        return "Put it in the environment variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    if "inference.environment." in name:
        return "A container's variables are stored with its job. Give inference.role the access instead."
    is_data = re.search(r"^mixture\.|^inference\.data\.", name)
    is_hub_key = is_data or re.search(r"^model\.|hf_|hub|^(use_auth_)?token$", name)
    if "hf_" in value or (is_hub_key and not is_url):
        return "Put a Hugging Face token in the environment variable HF_TOKEN."
    if is_url and (is_data or name.endswith("_uri")):
        return "Give the URL without it, and the credential in fsspec's FSSPEC_<PROTOCOL> variable."
    return "Put an inference server's key in the environment variable MIXTUNE_API_KEY."


def refuse_credential(key: str, value: str) -> None:
    in_url = re.search(rf"://{re.escape(MASK)}@|://.*[?&=]{re.escape(MASK)}", value)
    if in_url or (value.strip("'") == MASK and "args." in key):
        raise UserError(f"{key} has {MASK} where mixtune left out what may be a secret. Give the real value.")
    if is_credential(key, value):
        raise UserError(
            f"{key} holds a credential, and arguments and configs are printed and stored. "
            + _secret_advice(key, value)
        )


def clean(override: str, folders: Sequence[Path]) -> str:
    """`override` as Hydra should see it. A wrong key, option or a credential is refused."""
    left, equals, value = override.partition("=")
    key = left.lstrip("+~")
    if unescaped(key).startswith(OF_A_STAGE) and equals:
        stage, _, inner = unescaped(key).removeprefix(OF_A_STAGE).partition(".")
        value = clean(f"{inner}={value}", folders).partition("=")[2]
        # One key to Hydra, since both `objective` and `objective.beta` may be given.
        return f"pipeline.{escaped(f'stages.{stage}.{inner}')}={value}"
    refuse_credential(key, value)
    for choice in _choices(value):
        hide(choice, unescaped(key))
    if left.startswith("~"):
        return override
    if not equals:
        raise UserError(f"'{override}' is not an override. Write key=value, such as task=plan; see --help.")
    if key in ("hydra/sweeper", "hydra/launcher") and value in ("optuna", "joblib"):
        require_extra(value, override)
    if "@" in key or re.match(r"hydra[./]", key):
        return f"{left}={quote(value) if key.endswith('.dir') and not _is_one_value(value) else value}"
    if known := options(key, folders):
        for option in value.split(",") if re.fullmatch(r"[\w./,-]+", value) else ():
            if option.removesuffix(".yaml") not in known:
                hint = f"For any other model, set model.name={option}." if key == "model" else ""
                if (folders[0] / key / f"{option.removesuffix('.yml')}.yml").is_file():
                    hint = "Hydra reads only files that end in .yaml: rename yours."
                if not hint and len(folders) == 1:
                    hint = "Your own files need --config-dir DIR."
                raise UserError(f"{key} has no option '{option}'. {suggest(option, known)} {hint}")
        return f"{key}={value}"
    may_be_group = "." not in key and key not in Config.__dataclass_fields__
    if may_be_group and (near := get_close_matches(key, groups(folders), 1, 0.85)):
        raise UserError(f"unknown key '{key}'. Did you mean '{near[0]}'?")
    value = _as_text(key, value, keys.annotation_of(Config, key))
    if _parse(value) is None:
        raise UserError(
            f"cannot read the value in {override}. Text with spaces or punctuation needs quotes inside the "
            f"""shell's own, as in: "{key}='some text'" """
        )
    # Every key exists already, so the `+` that Hydra users type by habit must not be an error.
    return f"{'.'.join(map(escaped, key.split('.')))}={value}"


def with_stage_spelled_out(override: str, folders: Sequence[Path]) -> str:
    """`sft.train.lr=1` is short for `pipeline.stages.sft.train.lr=1`."""
    known = {*Config.__dataclass_fields__, *groups(folders), "hydra"}
    first, dot, rest = key_of(override).partition(".")
    is_short = dot and first not in known and rest.partition(".")[0] in known and first[:1] != "~"
    return OF_A_STAGE + override.lstrip("+") if is_short else override


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def laid_over(under: Sequence[str], over: Sequence[str]) -> list[str]:
    """Both, without those of `under` that name another model, mixture or dataset than `over` does."""
    given, replaced = set(map(key_of, over)), []
    if given & {"model", "model.name"}:
        replaced += ["model.name.", "model.revision."]
    if "mixture" in given:
        replaced.append("mixture.")
    for section, _, name in (key.rpartition(".") for key in given):
        if name in _LOCATIONS and section.startswith(("mixture.", "inference.data")):
            replaced += [f"{section}.{other}." for other in _LOCATIONS]
    return last_wins([*(x for x in under if not f"{key_of(x)}.".startswith(tuple(replaced))), *over])


def _choices(typed: str) -> list[Any]:
    """The one value that was typed, or a sweep's."""
    parsed = _parse(typed)
    if parsed is not None and parsed.is_choice_sweep():
        return [value_of(item) for item in parsed.sweep_string_iterator()]
    return [value_of(typed)]


def public_value(key: str, typed: str) -> str:
    """A typed value as it may be stored."""
    values = _choices(typed)
    shown = [public(value, unescaped(key)) for value in values]
    return typed if shown == values else ",".join(map(_typed, shown))


def public_command(words: Sequence[str]) -> list[str]:
    parts = (word.partition("=") for word in words)
    return [
        (unescaped(key) if key.startswith("pipeline.") else key)
        + equals
        + (value and public_value(key.lstrip("+"), value))
        for key, equals, value in parts
    ]


def escaped(name: str) -> str:
    """Hydra's keys are ASCII identifiers, and a source may be called `c++` or `français`."""
    is_plain = re.fullmatch(r"(?!(?i:null|true|false|-?inf|nan)$)[A-Za-z_][\w-]*|0|[1-9]\d*", name, re.ASCII)
    return name if is_plain else f"__{os.fsencode(name).hex()}__"


def unescaped(key: str) -> str:
    """A key or a name as it was typed."""
    return re.sub(r"\b__((?:[0-9a-f]{2})+)__\b", lambda hexed: os.fsdecode(bytes.fromhex(hexed[1])), key)


def merge_escaped(values: Any) -> Any:
    """Composed values, with what is under an escaped name merged into what is under the name itself."""
    if not isinstance(values, dict):
        return [merge_escaped(item) for item in values] if isinstance(values, list) else values
    merged: dict[Any, Any] = {}
    for name, value in values.items():
        name = unescaped(name) if isinstance(name, str) else name
        merged[name] = keys.merge(merged.get(name), merge_escaped(value))
    return merged


def last_wins(overrides: Sequence[str]) -> list[str]:
    """Drop each override whose key is set again later, so that a command can be extended at its end."""
    latest = {key_of(override): override for override in overrides}
    return list(latest.values())


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def override(key: str, value: Any, interpolates: bool = False) -> str:
    """An override that Hydra reads back as `value`. A `${...}` in it is text, unless it `interpolates`."""
    return f"{key}={_typed(value, interpolates)}"


def _typed(value: Any, interpolates: bool = False) -> str:
    if isinstance(value, keys.Section):
        return _typed(vars(value))
    if isinstance(value, dict):
        items = (f"{escaped(str(name))}:{_typed(item, interpolates)}" for name, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return f"[{','.join(_typed(item, interpolates) for item in value)}]"
    if not isinstance(value, Path | str):
        return json.dumps(value)
    # Hydra would read `null`, `true` and `007` as other things than text, and `${` as an interpolation.
    is_plain = re.fullmatch(r"[\w./-]+", str(value), re.ASCII) and value_of(str(value)) == str(value)
    text = str(value) if interpolates else re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return text if is_plain else quote(text)


def from_values(
    values: Mapping[str, Any], known_groups: Sequence[str], where: str = "", interpolates: bool = False
) -> Iterator[str]:
    """The overrides for values by key. A mapping in the place of a section sets only the keys that it has."""
    for name, value in values.items():
        key = keys.join(where, name)
        if key in known_groups and isinstance(value, str):
            yield f"{key}={value}"
        elif isinstance(value, dict) and value and _holds_keys(key):
            yield from from_values(value, known_groups, key, interpolates)
        else:
            yield override(key, value, interpolates)


def _holds_keys(key: str) -> bool:
    if key.partition(".")[0] == "hydra":
        return True
    if key.partition(".")[0] not in Config.__dataclass_fields__:  # A stage, or else `clean` refuses it.
        inner = ".".join(key.split(".")[3 if f"{key}.".startswith(OF_A_STAGE) else 1 :])
        return not inner or _holds_keys(inner)
    annotation = keys.annotation_of(Config, key)
    return keys.is_section(annotation) or any(map(keys.is_section, get_args(annotation)))


def value_of(typed: str) -> Any:
    """What Hydra makes of one typed value."""
    return _parse(typed).value() if _is_one_value(typed) else typed


def _parse(value: str) -> Any:
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None


def _is_one_value(value: str) -> bool:
    parsed = _parse(value)
    return parsed is not None and not parsed.is_sweep_override()


def _as_text(key: str, value: str, annotation: Any) -> str:
    parsed = _parse(value)
    name = key.rpartition(".")[2]
    quoted = parsed is not None and value.startswith(("'", '"'))
    if value == "null":
        return value
    if annotation is str and name in TEXT_KEYS:
        return escape_dollars(value if quoted else quote(value))
    if annotation is str and not quoted:
        is_sweep = parsed is not None and parsed.is_sweep_override()
        return value if is_sweep or (parsed and isinstance(parsed.value(), str)) else quote(value)
    if name in LABEL_KEYS and re.fullmatch(r"""\[[^\[\]'"\\$]+\]""", value):
        return "[" + ",".join(quote(item.strip()) for item in value[1:-1].split(",")) + "]"
    return value
