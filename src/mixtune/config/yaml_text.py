"""Make OmegaConf read users' text as text.

YAML 1.1 turns a source named `no` and the labels `Yes` and `007` into booleans and numbers, and OmegaConf
takes the `${price}` of a prompt for an interpolation. OmegaConf has no hook for its loader, so `install`
replaces the function that makes it.
"""

import re
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigSource
from omegaconf import _utils

TEXT_KEYS = ("text", "system", "prompt", "response", "chat_template", "pattern", "rubric")
LABEL_KEYS = ("values", "choices", "columns", "sheet", "stop", "add_tokens")

_TAG = "tag:yaml.org,2002:"
_SURPRISES = re.compile(r"(?i)yes|no|on|off|[-+]?0\d+|[-+]?\d+(:\d+)+(\.\d*)?")
# `${mixture.sources.reviews.system}` and `${oc.env:NAME}` are meant as interpolations; `${price}` is not.
_LITERAL_DOLLAR = re.compile(r"(?<!\\)\$\{(?!(mixture|inference|model|oc)\.|stage:)")
stock_loader = _utils.get_yaml_loader
stock_header = ConfigSource._get_header_dict


def escape_dollars(template: str) -> str:
    return _LITERAL_DOLLAR.sub(r"\\${", template)


def _keep_text(node: yaml.Node, under: str, is_label: bool) -> None:
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if isinstance(name, yaml.ScalarNode) and name.tag != _TAG + "merge":
                name.tag = _TAG + "str"
            last = str(name.value).rpartition(".")[2]  # A pipeline's stage has dotted keys.
            # A source or a stage may itself be called `values`.
            labels = is_label or (last in LABEL_KEYS and under not in ("sources", "stages"))
            _keep_text(value, last, labels)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, under, is_label)
    elif node.tag != _TAG + "null":
        if is_label or under in TEXT_KEYS:
            node.value = escape_dollars(node.value)
        if is_label or under in TEXT_KEYS or _SURPRISES.fullmatch(node.value):
            node.tag = _TAG + "str"


def _loader() -> Any:
    class Loader(stock_loader()):  # type: ignore[misc]
        def construct_document(self, node: yaml.Node) -> Any:
            _keep_text(node, "", False)
            return super().construct_document(node)

    return Loader


def install() -> None:
    _utils.get_yaml_loader = _loader
    # Hydra misses a `# @package` line behind the byte-order mark that Windows editors write.
    ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
        lambda config_text: stock_header(config_text.removeprefix("\ufeff"))
    )
