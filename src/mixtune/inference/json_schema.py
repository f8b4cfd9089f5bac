"""`inference.json_schema`: read it, validate outputs, and make a grammar of it for the local engines."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mixtune.errors import UserError
from mixtune.imports import require_extra

_KEY = "inference.json_schema"
# As `json.dumps` writes, which models know. Given free white space, a weak one never leaves it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def read(path: str | None) -> dict[str, Any] | None:
    if path is None:
        return None
    require_extra("json", _KEY)
    import jsonschema

    if not Path(path).is_file():
        raise UserError(f"{_KEY}: there is no file {path}.")
    try:
        schema = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{_KEY}: {path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise UserError(f'{_KEY}: {path} must hold an object, such as {{"type": "object", ...}}.')
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UserError(f"{_KEY}: {path} is no JSON Schema, at {error.json_path}: {error.message}") from None
    return schema


def judge(schema: dict[str, Any]) -> Callable[[str], str | None]:
    """A function from a text to why it does not fit."""
    import jsonschema
    import referencing.exceptions

    # With a registry of its own, it fetches no address that the schema names.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())

    def problem(text: str) -> str | None:
        try:
            validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        except jsonschema.ValidationError as error:
            return f"at {error.json_path}, {error.message:.200}"
        except referencing.exceptions.Unresolvable as error:
            raise UserError(f"{_KEY}: put what it refers to in the same file ({error}).") from None
        return None

    return problem


class Grammar:
    """What `Settings.grammar` is."""

    def __init__(
        self, schema: dict[str, Any], tokenizer: Any = None, stop_ids: list[int] | None = None
    ) -> None:
        """Without a transformers `tokenizer` it is only checked."""
        from llguidance import LLMatcher

        self.schema = schema | {"x-guidance": _SPACING | schema.get("x-guidance", {})}
        self._text = LLMatcher.grammar_from_json_schema(json.dumps(self.schema))
        if problem := LLMatcher.validate_grammar(self._text):
            raise UserError(f"{_KEY}: llguidance cannot enforce it: {problem.strip().splitlines()[0]}")
        self._tokenizer, self._stop_ids = tokenizer, stop_ids

    @functools.cached_property
    def _first(self) -> Any:
        from llguidance import LLMatcher, hf

        try:
            words = hf.from_tokenizer(self._tokenizer, eos_token=self._stop_ids)
        except ValueError as error:
            raise UserError(f"{_KEY}: llguidance cannot use this model's tokenizer: {error}") from None
        return LLMatcher(words, self._text, log_level=0)

    def start(self) -> Any:
        """llguidance's matcher, for one reply."""
        return self._first.deep_copy()
