"""Check an experiment's YAML file for the mistakes that Hydra would accept, or report in its own terms."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigSource

from mixtune.config.schema import Config
from mixtune.errors import UserError


def _package(text: str) -> str:
    """By Hydra's own parser of the header, so that both read it alike."""
    try:
        return ConfigSource._get_header_dict(text)["package"] or ""
    except ValueError:
        return ""


def check(file: Path, groups: Sequence[str], mixture_given: bool) -> None:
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
