"""Find the sources' teachers, and refuse one that cannot teach this student or that was replaced."""

from collections.abc import Mapping
from typing import Any

from mixtune.config.schema import Config
from mixtune.config.sources import BASE
from mixtune.config.training import Model
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.lengths import Lengths
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import UserError
from mixtune.models import families, locate

Found = dict[str, dict[str, Any]]  # By the key's value: its `name`, hub `revision`, `identity` and `context`.

_ASKED, _SAID = {"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "A test."}
_CHATS = [[_ASKED], [{"role": "system", "content": "Be brief."}, _ASKED], [_ASKED, _SAID, _ASKED]]
_WAY_ROUND = "Let it write the replies with task=infer, and name that predictions.jsonl as a source's path."


def find(config: Config, measured: Mapping[str, Lengths], recorded: Found | None) -> Found:
    """`recorded` is what a continued run found when it began."""
    found: Found = {}
    for name, source in config.mixture.sources.items():
        if (teacher := source.teacher) in (None, BASE):
            continue
        where, before = f"mixture.sources.{name}.teacher", (recorded or {}).get(teacher, {})
        if teacher not in found:
            info = locate.find(teacher, before.get("revision"), where)
            if info.family != families.DECODER or info.classes:
                raise UserError(
                    f"{where}: {teacher} is {info.model_class.value}, and no causal LM. {_WAY_ROUND}"
                )
            if info.stored_as not in locate.READABLE:
                raise UserError(
                    f"{where}: the {info.stored_as} weights of {teacher} cannot be read. Name its original."
                )
            if before.get("identity", info.identity) != info.identity:
                raise UserError(
                    f"{where}: {teacher} has changed since the training started. Put the earlier files back, "
                    "or start a new run in another hydra.run.dir."
                )
            found[teacher] = {key: getattr(info, key) for key in ("name", "revision", "identity", "context")}
        _check_tokens(config, found[teacher], where, has_chats=measured[name].longest > 0)
    return found


def model_of(config: Config, teacher: Mapping[str, Any]) -> Model:
    return Model(teacher["name"], teacher["revision"], trust_remote_code=config.model.trust_remote_code)


def _check_tokens(config: Config, teacher: Mapping[str, Any], where: str, has_chats: bool) -> None:
    """It grades the student's very tokens, so they must mean the same to it, and be laid out as it knows."""
    model, ours = model_of(config, teacher), identify_tokenizer(config.model, config.cache_dir)[0]
    theirs = identify_tokenizer(model, config.cache_dir)[0]
    if _vocabulary(ours) != _vocabulary(theirs) or ours.description.start_ids != theirs.description.start_ids:
        raise UserError(
            f"{where}: the vocabulary of {model.name} ({theirs.vocab_size:,} tokens) is not the student's "
            f"({ours.vocab_size:,}). {_WAY_ROUND}"
        )
    if not has_chats or ours.description.chat_template == theirs.description.chat_template:
        return
    for student, other in zip(_rendered(ours), _rendered(theirs), strict=True):
        if student != other:
            raise UserError(
                f"{where}: the chat template of {model.name} gives {other!r:.300}, and the student's gives "
                f"{student!r:.300}. Set model.chat_template to the teacher's. Or: {_WAY_ROUND}"
            )


def _vocabulary(tokenizer: Tokenizer) -> Any:
    if tokenizer.description.definition:
        import tokenizers

        return tokenizers.Tokenizer.from_str(tokenizer.description.definition).get_vocab()
    return tokenizer.hf and tokenizer.hf.get_vocab()


def _rendered(tokenizer: Tokenizer) -> list[str]:
    prompts = tokenizer.encode_prompts(_CHATS)
    return [*map(tokenizer.decode, prompts), tokenizer.decode(tokenizer.encode_reply([_ASKED], "A test."))]
