"""Keys that say what is trained, how, and where."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.keys import Affects, Section, chosen_key, key
from mixtune.errors import UserError

UNSEEN = "_unseen"  # Ends the name of a score on the records that training did not have.
_GOALS = {
    "min": r"(\w+_)?(loss|perplexity|error_rate|wer|cer|ter|mae|mse|rmse|memory_gb)"
    r"|kl|errors?|unreadable|cut_off|bits_per_byte",
    "max": r"(\w+_)?(accuracy(_low|_high)?|f1)|acc(_.*)?|exact_match.*|pass_at_\d+|chrf|bleu|rouge\w+|judge"
    r"|reward(_margin)?|tokens_per_second|mfu|mcc",
}


@dataclass
class TokenizerConfig(Section):
    name: str | None = key(None, "A hub id or folder; else the model's own tokenizer.")
    _target_: str | None = key(None, "A class or function that builds your own tokenizer.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_` or of the tokenizer, such as `tgt_lang`.")


@dataclass
class Model(Section):
    name: str = key("", "A hub id or a folder.")
    revision: str | None = key(None, "A hub branch, tag or commit.")
    init: str = key("pretrained", "Where the first weights come from.", choices=("pretrained", "random"))
    chat_template: str | None = key(None, "A Jinja chat template, or a file with one; else the model's own.")
    chat_template_args: dict[str, Any] = key({}, "Its variables, such as `{enable_thinking: false}`.")
    add_tokens: list[str] = key([], "Texts that become one new token each.")
    quantize: str | None = key(
        None, "QLoRA: the format of the layers' frozen matrices while training.", choices=("nf4", "int8")
    )
    trust_remote_code: bool = key(False, "Run code that ships with the model.", affects=Affects.SETUP)
    tokenizer: TokenizerConfig = key(TokenizerConfig(), "The tokenizer.")

    def __post_init__(self) -> None:
        self.name = absolute_if_local(self.name)
        if self.tokenizer.name:
            self.tokenizer.name = absolute_if_local(self.tokenizer.name)
        if self.chat_template:
            self.chat_template = absolute_if_local(self.chat_template)

    def exported(self, asked: "Model") -> "Model":
        """For what was trained under this section, which holds its template. `asked` may add variables."""
        variables = self.chat_template_args | asked.chat_template_args
        return replace(self, chat_template=None, chat_template_args=variables)

    def check(self, where: str) -> None:
        if not self.name:
            raise UserError(f"{where}.name is empty. Set it to a hub id or a folder.")
        if self.add_tokens and self.tokenizer._target_:
            raise UserError(f"{where}.add_tokens cannot change your own tokenizer. Add them in its code.")
        if not all(token.strip() for token in self.add_tokens):
            raise UserError(f"{where}.add_tokens has an empty token. Remove it.")
        if is_gguf(self.name):
            raise UserError(f"{where}.name cannot be a GGUF file. To score it or chat, set inference.model.")
        for dotted, name in (("name", self.name), ("tokenizer.name", self.tokenizer.name or "")):
            if (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not os.path.isdir(name):
                raise UserError(f"{where}.{dotted}: there is no folder {name}. Give a folder or a hub id.")


def absolute_if_local(name: str) -> str:
    """Make `name` absolute if it is on disk, since workers may start in another folder."""
    expanded = os.path.expanduser(name)
    return os.path.abspath(expanded) if name and os.path.exists(expanded) else name


def is_gguf(name: str | None) -> bool:
    return name is not None and name.endswith(".gguf") and not os.path.isdir(name)


def model_in(name: str, key: str) -> str:
    """A run stands for its model/, and a pipeline for that of its last training. `key` named it."""
    summary = Path(name, "summary.json")
    if not summary.exists() or Path(name, "config.json").exists():
        return name
    model = Path(name, files.read_json(summary).get("last_training") or "", "model")
    if not model.is_dir():
        raise UserError(f"{key}: the run in {name} has exported no model/. Finish its training first.")
    return str(model)


@dataclass
class Adapter(Section):
    kind: str = key("none", "Set by the `adapter` group.", choices=("none", "lora"))
    rank: int = key(16, "The rank of the update.", minimum=1, used_by=("lora",))
    alpha: float = key(32.0, "The update is scaled by alpha / rank.", above=0, used_by=("lora",))
    dropout: float = key(0.0, "Dropout on the adapter's input.", minimum=0, maximum=1, used_by=("lora",))
    targets: list[str] = key(["all-linear"], "Names of the modules to adapt.", used_by=("lora",))
    dora: bool = key(False, "DoRA: also train the length of each output's weights.", used_by=("lora",))
    rslora: bool = key(False, "rsLoRA: scale the update by alpha / sqrt(rank).", used_by=("lora",))


@dataclass
class Train(Section):
    epochs: float = chosen_key(
        "One epoch is as many rows as the trained sources hold together.", 1.0, above=0, ending=True
    )
    steps: int | None = key(None, "The run's length; wins over `epochs`.", minimum=1, ending=True)
    until: str | None = key(
        None,
        "Last until the first or the last source is used up; wins over `epochs`.",
        choices=("first_exhausted", "all_exhausted"),
        ending=True,
    )
    subset: float = key(1.0, "The fraction of each source's rows that is trained on.", above=0, maximum=1)
    batch_size: int = chosen_key("Rows per step, over all ranks.", 64, minimum=1)
    micro_batch_size: int | None = key(
        None, "Rows per forward pass on one rank; else chosen to fit.", minimum=1, affects=Affects.SPEED
    )
    seq_len: int = chosen_key("Tokens per row.", 2048, minimum=2)
    packing: bool = key(True, "Fill each row with several examples of one source.")
    lr: float = chosen_key("The peak learning rate.", 2e-5, minimum=0)
    schedule: str = key(
        "cosine", "Its decay after warm-up.", choices=("cosine", "linear", "constant", "wsd"), ending=True
    )
    min_lr: float = key(0.0, "The rate at which the decay ends.", minimum=0, ending=True)
    decay: float = key(
        0.2, "The decay of `wsd`: below 1 a fraction of the run, else steps.", above=0, ending=True
    )
    warmup: float = key(0.03, "Below 1 a fraction of the run, else steps.", minimum=0)
    weight_decay: float = key(0.0, "Applied to matrices, not to biases or norms.", minimum=0)
    max_grad_norm: float = key(1.0, "Clip gradients to this norm; 0 turns clipping off.", minimum=0)
    precision: str = key(
        "auto", "Of the matrix products; weights stay fp32.", choices=("auto", "fp32", "bf16", "fp16")
    )
    activation_checkpointing: bool = key(
        False, "Recompute activations to save memory.", affects=Affects.SPEED
    )
    kernels: str = key(
        "auto",
        "Fused norms, RoPE, MLPs and loss; `auto` compiles them on a GPU, and `stock` fuses no layer.",
        choices=("auto", "compiled", "eager", "stock"),
        affects=Affects.SPEED,
    )
    compile: bool = key(
        False, "Compile the layers with `torch.compile`; for long runs.", affects=Affects.SPEED
    )
    eval_every: int = chosen_key(
        "Steps between evaluations; 0 keeps the first and last.",
        100,
        minimum=0,
        affects=Affects.SPEED,
        ending=True,
    )
    eval_sources: list[str] | None = key(None, "The sources averaged in `eval/loss`; else all held out.")
    eval_part: str = key("all", "Which held-out rows are evaluated.", choices=("all", "even", "odd"))
    score_every: int | None = key(
        None, "Steps between scorings of `inference.data`; else none.", minimum=1, ending=True
    )
    select: str = chosen_key("Which step becomes model/.", "last", choices=("last", "best"), ending=True)
    select_by: str = key(
        "eval/loss",
        "What `select=best`, `patience` and `sampler=adaptive` go by, such as predictions/accuracy.",
        ending=True,
    )
    select_goal: str | None = key(
        None, "Which end of it is best; else as the metric's name says.", choices=("min", "max"), ending=True
    )
    patience: int | None = key(
        None, "Stop after so many evaluations without a new best.", minimum=1, ending=True
    )
    extend: str | None = key(
        None,
        "A run to go on from, with its optimizer state and its place in the data.",
        path=True,
        ending=True,
    )
    checkpoint_every: int = chosen_key(
        "Steps between checkpoints; 0 keeps the last.", 500, minimum=0, affects=Affects.SPEED
    )
    checkpoint_minutes: float = key(
        30.0,
        "The longest time without one, unless this or `checkpoint_every` is 0.",
        minimum=0,
        affects=Affects.SPEED,
    )
    keep_last: int = key(2, "How many of the newest checkpoints stay.", minimum=1, affects=Affects.SPEED)
    keep_best: int = key(
        0, "How many checkpoints with the lowest `eval/loss` stay too.", minimum=0, affects=Affects.SPEED
    )
    checkpoint_uri: str | None = key(
        None, "A folder or URL (s3://...) for checkpoints; else the run folder.", path=True, ending=True
    )
    profile: bool = key(False, "Write a profiler trace of one step to profile/.", affects=Affects.SPEED)

    def check(self, where: str) -> None:
        if self.lr is not None and self.min_lr > self.lr:
            raise UserError(f"{where}.min_lr={self.min_lr:g} is above {where}.lr={self.lr:g}.")

    @property
    def tracks_best_step(self) -> bool:
        """Whether steps are compared by `select_by`."""
        return self.select == "best" or self.patience is not None

    @property
    def minimises(self) -> bool:
        return (self.select_goal or known_goal(self.select_by)) == "min"

    @property
    def compared_every(self) -> int:
        """The steps between two candidates for the best step; 0 if only the last step is one."""
        periods = [self.score_every, self.eval_every if self.select_by.startswith("eval/") else None]
        return min(filter(None, periods), default=0)

    @property
    def most_checkpoints(self) -> int:
        """The most checkpoints that are kept at one time."""
        return self.keep_last + self.keep_best + (self.select == "best") + (self.schedule == "wsd")

    def sure_checkpoints(self, done: int, steps: int) -> int:
        """How many are saved after step `done` and before the last, however the evaluations go."""
        periods = range(self.checkpoint_every, steps, self.checkpoint_every) if self.checkpoint_every else ()
        others = {self.steady_steps(steps)} if self.schedule == "wsd" else set()
        others |= {self.compared_every} if self.select == "best" else set()
        regular = max(0, len(periods) - done // (self.checkpoint_every or 1))
        return regular + sum(done < step < steps and step not in periods for step in others)

    def warmup_steps(self, steps: int) -> int:
        return _in_steps(self.warmup, steps)

    def steady_steps(self, steps: int) -> int:
        """The last step before the decay."""
        decaying = {"constant": 0, "wsd": _in_steps(self.decay, steps)}.get(self.schedule, steps)
        return max(self.warmup_steps(steps), steps - decaying)


def is_due(step: int, every: int | None, steps: int) -> bool:
    """For what happens `every` so many steps, and after the last."""
    return step == steps or bool(every and step % every == 0)


def _in_steps(length: float, steps: int) -> int:
    return math.ceil(round(length * steps, 9) if length < 1 else length)


def known_goal(metric: str) -> str | None:
    """`min` or `max`, from the part of the name that is not a source's, a task's or an inference's."""
    first, *rest = metric.removeprefix("eval/").split("/")
    per_source = ("loss", "accuracy", "reward", "reward_accuracy", "reward_margin", "kl", "cut_off")
    of_sources = metric.startswith("eval/") or first in per_source
    name = (first if of_sources or not rest else rest[-1]).removesuffix(UNSEEN)
    return next((goal for goal, form in _GOALS.items() if re.fullmatch(form, name, re.IGNORECASE)), None)


def require_goal(metric: str, goal: str | None, key: str) -> None:
    if not (goal or known_goal(metric)):
        raise UserError(
            f"mixtune cannot tell whether a high or a low '{metric}' is best. Set {key}=max or min."
        )
