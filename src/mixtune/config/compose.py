"""From Hydra's composition to a checked `Config`."""

import dataclasses
import functools
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mixtune import console
from mixtune.config import advice, keys, overrides, yaml_text
from mixtune.config.parts import Part
from mixtune.config.schema import Config
from mixtune.config.training import model_in
from mixtune.errors import UserError
from mixtune.redaction import hide

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package; a checkout has it at the top level.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"
PRIMARY = "mixtune"


def _defaults() -> dict[str, Any]:
    """A group has the keys of all of its options, except those on whose default they disagree."""
    defaults: dict[str, Any] = Config().to_dict() | {"pipeline": {}}
    for name, section in vars(Config()).items():
        if isinstance(section, Part):
            options = [dataclasses.asdict(option()) for option in section.options().values()]
            for key, value in (item for option in options for item in option.items()):
                if all(option.get(key, value) == value for option in options):
                    defaults[name].setdefault(key, value)
                elif key != "kind":
                    defaults[name].pop(key, None)
    return defaults


@functools.cache
def register() -> None:
    """Before Hydra composes. `--help` and most refusals do not wait for it."""
    yaml_text.install()
    OmegaConf.register_new_resolver("mixtune.sample", lambda name: str(PACKAGE / "sample" / name))
    OmegaConf.register_new_resolver("mixtune.unique", lambda: secrets.token_hex(2), use_cache=True)
    defaults = OmegaConf.create(_defaults())
    for name in defaults:
        # Open sections let an override set any key without a `+`. `keys.build` refuses the wrong ones.
        if isinstance(defaults[name], DictConfig):
            OmegaConf.set_struct(defaults[name], False)
    ConfigStore.instance().store("mixtune_schema", defaults)
    # Stored under its own name, so that the user's folder can be searched first without a config.yaml
    # of theirs replacing ours.
    primary = OmegaConf.load(CONF / "config.yaml")
    OmegaConf.update(primary, "hydra.searchpath", [f"file://{CONF}"])
    ConfigStore.instance().store(PRIMARY, primary)


def search_folders(config_dir: str | Path | None) -> list[Path]:
    """Where options are looked up. The user's come first, so that they win over a shipped name."""
    if config_dir is None:
        return [CONF]
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir: there is no folder {folder}.")
    return [folder, CONF]


@contextmanager
def readable_errors() -> Iterator[None]:
    """Report Hydra's, OmegaConf's and YAML's complaints as the user's mistakes that they are."""
    try:
        yield
    except keys.UnknownKey as error:
        raise UserError(f"{error} {advice.for_key(error.where, error.name, error.nearby)}") from None
    except yaml.YAMLError as error:
        raise UserError(
            f"invalid YAML: {error}\nText that starts with '{{' or has ': ' needs quotes."
        ) from None
    except UnicodeDecodeError as error:
        raise UserError(f"a YAML file is not UTF-8 ({error}). Save your YAML files as UTF-8.") from None
    except (HydraException, OmegaConfBaseException) as error:
        lines = f"{error}\n{error.__cause__ or ''}".partition("Config search path:")[0].splitlines()
        kept = dict.fromkeys(line for line in lines if line.strip() and "_type=" not in line)
        raise UserError("\n".join(kept)) from None


@contextmanager
def initialized(folders: Sequence[Path]) -> Iterator[None]:
    """Within this, Hydra composes from these `search_folders`. It does already in a sweep's job."""
    register()
    with readable_errors(), ExitStack() as stack:
        if not GlobalHydra.instance().is_initialized():
            stack.enter_context(hydra.initialize_config_dir(str(folders[0]), version_base="1.3"))
        yield


def compose(arguments: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The config that the command would run with these overrides."""
    folders = search_folders(config_dir)
    cleaned = clean(arguments, folders)
    with initialized(folders):
        return resolve(hydra.compose(PRIMARY, cleaned))


def chosen(group: str, arguments: Sequence[str], config_dir: str | Path | None) -> str:
    """The option of `group` under these overrides, one of which may be an experiment that chooses it."""
    folders = search_folders(config_dir)
    cleaned = clean(arguments, folders)
    with initialized(folders):
        return hydra.compose(PRIMARY, cleaned, return_hydra_config=True).hydra.runtime.choices[group]


@readable_errors()
def resolve(composed: DictConfig) -> Config:
    if composed.pipeline.keys() - {"stages"} or composed.pipeline.get("stages"):
        raise UserError("pipeline.* needs a pipeline=<name>, whose file has `stages`.")
    values = overrides.merge_escaped(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    if "experiment" in values:
        raise UserError("an experiment's YAML file must start with the line: # @package _global_")
    del values["pipeline"]
    _refuse_credentials(values, "")
    hide(values)
    config = keys.build(Config, values)
    if config.model.name and not config.only_scores:
        config.model.name = model_in(config.model.name, "model.name")
    inference = config.inference
    if config.mixture.score and not inference.data.location:
        inference.data = dataclasses.replace(config.mixture.score, **keys.stated(inference.data))
    if not inference.data.location and keys.stated(inference.data):
        console.notice("inference.data has no path, hub or _target_, so nothing is scored.")
    _reset_unused(config)
    keys.check(config)
    return config


def _check_experiments(arguments: Sequence[str], folders: Sequence[Path]) -> None:
    given = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    for name in re.findall(r"[^\s,'\"\[\]()]+", given.get("experiment", "")):
        file = folders[0] / "experiment" / f"{name.removesuffix('.yaml')}.yaml"
        if file.is_file():
            _check_experiment(file, overrides.groups([CONF]), "mixture" in given)


@readable_errors()
def clean(arguments: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """The overrides as Hydra should see them, once all that can be checked beforehand has been."""
    if any(re.match(r"\+*pipeline=(?!none$)", argument) for argument in arguments):
        arguments = [overrides.with_stage_spelled_out(argument, folders) for argument in arguments]
    cleaned = overrides.last_wins([overrides.clean(argument, folders) for argument in arguments])
    _check_experiments(cleaned, folders)
    return cleaned


def _refuse_credentials(value: Any, where: str) -> None:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_credentials(item, keys.join(where, name))
    elif isinstance(value, str) and ".values." not in where:
        overrides.refuse_credential(where, value)


def _reset_unused(config: Config) -> None:
    """As `Part.variant_for` does, for the groups whose options are fixed."""
    for dotted, field, value, section, _ in keys.entries(config):
        used_by, kind = keys.rules(field).used_by, getattr(section, "kind", None)
        if used_by and kind not in used_by and value != keys.default(field):
            console.notice(f"{dotted.partition('.')[0]}={kind} ignores {dotted}.")
            setattr(section, field.name, keys.default(field))


def _package(text: str) -> str:
    """By Hydra's own parser of the header, so that both read it alike."""
    try:
        return ConfigSource._get_header_dict(text)["package"] or ""
    except ValueError:
        return ""


def _check_experiment(file: Path, groups: Sequence[str], mixture_given: bool) -> None:
    text = file.read_text(encoding="utf-8-sig")
    if _package(text).partition(".")[0] not in ("_global_", *Config.__dataclass_fields__):
        raise UserError(f"{file} must start with this line, above any other comment:\n  # @package _global_")
    recipe = yaml.safe_load(text) or {}
    if not isinstance(recipe, dict) or not isinstance(defaults := recipe.get("defaults") or [], list):
        raise UserError(f"{file} must be a mapping of keys to values, in which 'defaults' is a list.")
    for entry, option in (item for spec in defaults if isinstance(spec, dict) for item in spec.items()):
        group = str(entry).rpartition(" ")[2].lstrip("/")
        is_own_group = "/" not in str(entry) and (file.parent / group).is_dir()
        if group in groups and str(entry).split() != ["override", f"/{group}"] and not is_own_group:
            raise UserError(
                f"{file}: in defaults, write '{entry}: {option}' as 'override /{group}: {option}'."
            )
    # Hydra would merge the sources that an experiment lists into the sample's, and train on both.
    mixture = recipe.get("mixture")
    listed = mixture.get("sources") if isinstance(mixture, dict) else None
    sources = [spec for spec in listed.values() if isinstance(spec, dict)] if isinstance(listed, dict) else []
    located = any({"path", "hub", "_target_"} & set(source) for source in sources)
    inherits = any(isinstance(entry, str) and entry != "_self_" for entry in defaults)
    if located and not (mixture_given or inherits or "/mixture" in str(defaults)):
        raise UserError(
            f"{file} lists sources, which would be added to the sample's. Put this under its first "
            "line:\n  defaults:\n    - override /mixture: none"
        )
