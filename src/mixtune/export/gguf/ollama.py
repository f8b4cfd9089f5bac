"""Ollama's Modelfile. Its templates are Go's, so one is derived from what the Jinja template renders."""

import json
import re

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.tokenizer import Tokenizer
from mixtune.export.gguf import vocabulary

_MARK = re.compile(r"Qx\d+xQ")
_TURNS = ["user", "assistant", "user", "assistant", "user"]


def modelfile(tokenizer: Tokenizer, stop_ids: list[int], file_name: str, scored: Inference) -> str:
    """Its sampling settings are those of the inference `scored`."""
    lines = [f"FROM {json.dumps(f'./{file_name}', ensure_ascii=False)}"]
    if template := _template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        console.notice(
            "the Modelfile has no TEMPLATE, as this chat template does more than put fixed text between the "
            "messages. Check the one that Ollama picks, with: ollama show --template"
        )
    # Ollama's own defaults sample, from the 40 likeliest tokens, and penalise repeats.
    decoding = {"temperature": scored.temperature, "top_p": scored.top_p, "top_k": 0, "repeat_penalty": 1}
    lines += [f"PARAMETER {name} {value:g}" for name, value in decoding.items()]
    stops = [*(tokenizer.decode([id]) for id in stop_ids), *scored.stop]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\n\r]+', stop)]
    return "\n".join(lines) + "\n"


def _gaps(tokenizer: Tokenizer, roles: list[str]) -> list[str] | None:
    """The text before, between and after such messages, in a prompt."""
    marks = [f"Qx{at}xQ" for at in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        text = tokenizer.render_prompt(messages)
    except BadRecord:
        return None
    if vocabulary.adds_start(tokenizer):
        text = text.removeprefix(tokenizer.decode(tokenizer.description.start_ids))
    return _MARK.split(text) if _MARK.findall(text) == marks else None


def _template(tokenizer: Tokenizer) -> str | None:
    if not (gaps := _gaps(tokenizer, _TURNS)):
        return None
    start, asked, answered, *_, end = gaps
    if gaps[3:5] != [asked, answered] or _gaps(tokenizer, _TURNS[:1]) != [start, end]:
        return None
    opening = _escape(start)
    if system := _gaps(tokenizer, ["system", *_TURNS]):
        if system[2:] != gaps[1:]:
            return None
        opening = _go_if(".System", f"{_escape(system[0])}{{{{ .System }}}}{_escape(system[1])}", opening)
    user = "{{ .Content }}" + _go_if("eq (len (slice $.Messages $at)) 1", _escape(end), _escape(asked))
    assistant = _go_if('eq .Role "assistant"', "{{ .Content }}" + _escape(answered), "")
    turn = _go_if('eq .Role "user"', user, assistant)
    return f"{opening}{{{{ range $at, $_ := .Messages }}}}{turn}{{{{ end }}}}"


def _go_if(condition: str, then: str, otherwise: str) -> str:
    tail = f"{{{{ else }}}}{otherwise}" if otherwise else ""
    return f"{{{{ if {condition} }}}}{then}{tail}{{{{ end }}}}"


def _escape(text: str) -> str:
    """Escape whatever Go or the Modelfile's parser would read as syntax."""
    return re.sub(r'[{"\r]', lambda match: f'{{{{ "\\x{ord(match[0]):02x}" }}}}', text)
