"""Run a chat template, which is Jinja code, as transformers does."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mixtune.data.examples.messages import Messages
from mixtune.data.readers.chunks import BadRecord
from mixtune.errors import UserError, suggest

# For models that have no template. `bos_token` is put in front where the tokenizer starts texts with it.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
REFUSED = "refused by the chat template"
_SUPPLIED = ("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token")


class _Generation(Extension):
    """Accepts transformers' `{% generation %}` blocks; replies are found without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=str, **options)


# The same sandbox as in transformers, which is too slow for workers to import.
_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = to_json
_JINJA.globals["raise_exception"] = _refuse
_JINJA.globals["strftime_now"] = lambda form: datetime.now().strftime(form)


@contextmanager
def _checking_syntax() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"the chat template is not valid Jinja: line {error.lineno}: {error.message}. "
            "Fix model.chat_template."
        ) from None


class Template:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        with _checking_syntax():
            self._template = _JINJA.from_string(source)
        # Copying the ChainMap would be a third of every rendering.
        self._template.globals = dict(self._template.globals)
        self._variables = variables

    def render(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=generation_prompt,
            )
        except Exception as error:
            message = f"is {REFUSED}: {error}. Fix the record or set model.chat_template."
            raise BadRecord(message, REFUSED) from None


def with_arguments(source: str, arguments: dict[str, Any]) -> str:
    """The template with new defaults for its variables. They are part of its text, so that an exported
    model is prompted as it was trained, by any loader or server."""
    settings = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in sorted(arguments.items())
    )
    return source if source.startswith(settings) else settings + source


def check_arguments(sources: list[str], arguments: dict[str, Any]) -> None:
    """Refuse an argument that would have no effect."""
    if not arguments:
        return
    with _checking_syntax():
        read = {node.name for source in sources for node in _JINJA.parse(source).find_all(jinja2.nodes.Name)}
    for name in arguments:
        where = f"model.chat_template_args.{name}"
        if name in _SUPPLIED:
            raise UserError(f"{where} cannot be set, as mixtune supplies it. Remove that key.")
        if name not in read:
            pattern = r"(?<![\w.\]])(\w+)(?: is (?:not |un)?defined| ?\| ?default)"
            optional = set(re.findall(pattern, "".join(sources)))
            known = sorted(optional & read - set(_SUPPLIED))
            hint = suggest(str(name), known) if known else "It takes none."
            raise UserError(f"{where}: the chat template has no such variable. {hint}")
