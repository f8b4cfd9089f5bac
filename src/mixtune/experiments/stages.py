"""From a pipeline's YAML and the command's overrides to the config of each stage."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from mixtune.config import compose, overrides
from mixtune.config.overrides import OF_A_STAGE, key_of
from mixtune.config.schema import Config
from mixtune.config.training import Model
from mixtune.errors import UserError, suggest
from mixtune.runs.folder import REPLACED, RunFolder
from mixtune.tasks import export

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
# These sections are one task's, so what the command sets in them is not for the other stages.
_OF_ONE_TASK = ("export", "chat", "audit", "search")


@dataclasses.dataclass(eq=False)
class Stage:
    name: str
    config: Config
    folder: RunFolder
    start: "Stage | None"  # The training whose model it takes.
    reads: "list[Stage]"  # Those whose files it names.

    @property
    def trains(self) -> bool:
        return self.config.task in ("run", "train")

    @property
    def after(self) -> "list[Stage]":
        return list(dict.fromkeys(filter(None, [self.start, *self.reads])))


@contextmanager
def blamed(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"stage '{name}': {error}") from None


def read(
    composed: DictConfig,
    cleaned: Sequence[str],
    folders: Sequence[Path],
    folder_of: Callable[[str, Config], RunFolder],
) -> list[Stage]:
    """`composed` is what Hydra made of `cleaned`."""
    listed = _listed(composed)
    if composed.task not in ("run", "plan", "prepare"):
        raise UserError(
            f"a pipeline's stages have their own tasks. Put task={composed.task} in one, or use it on a "
            f"pipeline's model with: mixtune --from DIR task={composed.task}"
        )
    everywhere, own = _divided(cleaned, list(listed))
    stages: list[Stage] = []
    with compose.initialized(folders):
        for name, values in listed.items():
            with blamed(name), compose.readable_errors():
                written = list(overrides.from_values(values, overrides.groups(folders), interpolates=True))
                written = compose.clean(written, folders)
                stages.append(_stage(name, written, everywhere, own[name], stages, folder_of))
    tasks = {stage.config.task for stage in stages}
    for key in map(key_of, everywhere):
        if (section := key.partition(".")[0]) in _OF_ONE_TASK and section not in tasks:
            raise UserError(f"{key} has no effect, as no stage has task: {section}.")
    return stages


def _listed(composed: DictConfig) -> dict[str, dict[str, Any]]:
    pipeline: Any = OmegaConf.to_container(composed.pipeline)
    for key in pipeline:
        if key != "stages" and not overrides.unescaped(key).startswith("stages."):
            raise UserError(f"unknown key 'pipeline.{key}'. A pipeline has only `stages`.")
    stages = pipeline["stages"]
    if not (isinstance(stages, dict) and all(isinstance(x, dict | None) for x in stages.values())):
        raise UserError("a pipeline's `stages` must map names to overrides, as in: sft: {mixture: chats}")
    for name in stages:
        if not _NAME.fullmatch(name) or name in (REPLACED, "model"):
            raise UserError(
                f"a stage names a folder, and cannot be called {name!r}. Use up to 40 letters, digits, '_' "
                f"and '-', other than model and {REPLACED}."
            )
    return {name: values or {} for name, values in stages.items()}


def _divided(cleaned: Sequence[str], names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The overrides for every stage, and those for each one."""
    everywhere: list[str] = []
    own: dict[str, list[str]] = {name: [] for name in names}
    for override in cleaned:
        key = overrides.unescaped(key_of(override))
        if key.startswith(OF_A_STAGE):
            name, _, inner = key.removeprefix(OF_A_STAGE).partition(".")
            if name not in own:
                raise UserError(f"{name}.{inner}: the pipeline has no stage '{name}'. {suggest(name, names)}")
            inner = ".".join(map(overrides.escaped, inner.split(".")))
            own[name].append(f"{inner}={override.partition('=')[2]}")
        elif key not in ("pipeline", "task") and not re.match(r"hydra[./]", key):
            everywhere.append(override)
    return everywhere, own


def _stage(
    name: str,
    written: list[str],
    everywhere: list[str],
    typed: list[str],
    earlier: list[Stage],
    folder_of: Callable[[str, Config], RunFolder],
) -> Stage:
    own = {key_of(override): override.partition("=")[2] for override in [*written, *typed]}
    for key in own:
        if re.match(r"(hydra|pipeline)\b", key):
            raise UserError(f"{key} is the whole pipeline's, and no stage can set it.")
    others = tuple(f"{task}." for task in _OF_ONE_TASK if task != own.get("task"))
    trainings = [stage for stage in earlier if stage.trains]
    has_model = bool(own.keys() & {"model", "model.name"})
    if has_model and (trainings or own.get("task", "run") not in ("run", "train")):
        others += ("model=", "model.name=", "model.revision=")  # These say where the first training starts.
    everywhere = [override for override in everywhere if not override.startswith(others)]
    arguments = overrides.laid_over(overrides.laid_over(written, everywhere), typed)
    keys = list(map(key_of, arguments))
    has_data = any(re.fullmatch(r"mixture\.sources\.[^.]+\.(path|hub|_target_)", key) for key in keys)
    if has_data and not {"mixture", "experiment"} & set(keys):  # Its sources would join the sample's.
        arguments.append("mixture=none")
    reads: list[Stage] = []
    OmegaConf.register_new_resolver("stage", lambda other: _folder(str(other), earlier, reads), replace=True)
    composed = hydra.compose(compose.PRIMARY, [*arguments, "pipeline=none"])

    if has_model:
        named = composed.model.name
        trainings = [x for x in trainings if named in (str(x.folder.path), str(x.folder.model))]
        if reads and not trainings:
            raise UserError(
                "model.name takes a stage that trains, as in ${stage:sft}. To score any other result of a "
                "stage, name it as inference.model."
            )
    start = trainings[-1] if trainings else None
    if start:  # Its model/ is not there yet.
        composed.model.name = first_model(start).name
    reads.clear()
    config = compose.resolve(composed)
    if start:
        config.model = _following(config.model, start, own)
    if config.task == "infer" and not config.inference.model and not has_model:
        exports = [x for x in earlier if x.config.task == "export" and x.start is start]
        if exports and not config.inference.server_url:
            config.inference.model = str(export.path(exports[-1].config, exports[-1].folder))
            reads.append(exports[-1])
    if config.task == "export":
        config.export.model = config.export.model or config.model.name
    return Stage(name, config, folder_of(name, config), start, reads)


def _folder(name: str, earlier: list[Stage], reads: list[Stage]) -> str:
    """The value of `${stage:name}`."""
    by_name = {stage.name: stage for stage in earlier}
    if name not in by_name:
        raise UserError(f"no earlier stage is called '{name}'. {suggest(name, by_name)}")
    reads.append(by_name[name])
    return str(by_name[name].folder.path)


def _following(model: Model, start: Stage, own: dict[str, str]) -> Model:
    """`model`, for the result of `start`, which brings its tokenizer and template."""
    trained, tokenizer = start.config.model, model.tokenizer
    if not any(key.startswith("model.tokenizer.") for key in own):
        tokenizer = dataclasses.replace(trained.tokenizer, name=None)
    return dataclasses.replace(
        model,
        name=str(start.folder.model),
        revision=None,
        init=model.init if "model.init" in own else "pretrained",
        add_tokens=[token for token in model.add_tokens if token not in first_model(start).add_tokens],
        chat_template_args=trained.chat_template_args | model.chat_template_args,
        trust_remote_code=trained.trust_remote_code or model.trust_remote_code,
        tokenizer=tokenizer,
    )


def first_model(stage: Stage) -> Model:
    """One that exists before any stage has run, and has the architecture and the tokens of this stage's."""
    model = stage.config.model
    if not stage.start:
        return model
    first = first_model(stage.start)
    return dataclasses.replace(
        model,
        name=first.name,
        revision=first.revision,
        init=first.init,
        add_tokens=[*first.add_tokens, *model.add_tokens],
        chat_template=model.chat_template or first.chat_template,
        tokenizer=dataclasses.replace(model.tokenizer, name=model.tokenizer.name or first.tokenizer.name),
    )
