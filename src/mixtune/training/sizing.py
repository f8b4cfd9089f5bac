"""Estimate memory per device, and from it choose the backend and the size of a forward pass."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from mixtune.config.schema import Config
from mixtune.models import load, lora
from mixtune.models import precision as precisions
from mixtune.training import device as devices
from mixtune.training.micro_batches import MicroBatch

GB = 2**30
_USABLE = 0.85  # Of a device's memory; the rest is for fragmentation and the estimate's own error.
_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 16384}  # Larger passes take more memory and run no faster.
_SHORT_ROW = 128  # If rows of this many tokens do not fit, their length is not the trouble.
_RUNTIME = {"cpu": 0.55 * GB, "cuda": 1.0 * GB}  # The libraries, or the CUDA context.


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that memory and FLOPs follow from."""

    parameters: int
    trainable: int
    layers: int
    per_layer: int  # Parameters of one layer.
    hidden: int
    vocabulary: int

    @staticmethod
    def of(model: torch.nn.Module) -> "Shape":
        layers = load.layers(model)
        per_layer = max(sum(value.numel() for value in layer.parameters()) for layer in layers)
        vocabulary, hidden = model.get_input_embeddings().weight.shape  # type: ignore[operator]
        return Shape(
            parameters=sum(value.numel() for value in model.parameters()),
            trainable=sum(value.numel() for value in model.parameters() if value.requires_grad),
            layers=len(layers),
            per_layer=per_layer,
            hidden=hidden,
            vocabulary=vocabulary,
        )

    def flops(self, batch: MicroBatch) -> float:
        """Of a pass forward and back, without padding or what activation checkpointing computes twice."""
        times = 2 + self.trainable / self.parameters  # Frozen weights need no gradient of their own.
        products = self.layers * self.per_layer * batch.position_ids.numel()
        products += self.vocabulary * self.hidden * len(batch.targets)
        pairs = (
            sum(length**2 - left**2 for length, left in zip(batch.lengths, batch.prefix_lengths, strict=True))
            / 2
        )
        return 2 * times * products + 12 * self.layers * self.hidden * pairs


@dataclass(frozen=True)
class Budget:
    """One rank's memory under `config`, whose precision is resolved."""

    shape: Shape
    config: Config
    processes: int
    device: str  # "cpu" or "cuda"
    memory: int

    @property
    def _width(self) -> int:
        return precisions.DTYPES[self.config.train.precision].itemsize

    def state(self) -> float:
        """Bytes of weights, gradients, optimizer state and their working copies."""
        shape, backend, width = self.shape, self.config.backend, self._width
        trainable, frozen = shape.trainable, (shape.parameters - shape.trainable) * width
        outside_layers = shape.parameters - shape.layers * shape.per_layer
        on_device = not (backend.offload and self.device == "cuda")
        gathered = (outside_layers + 2 * shape.per_layer) * (2 * width + 4)
        if backend.kind == "fsdp":
            # On a CPU, rank 0 loads the whole model into the memory that it trains in.
            gathered += 4 * shape.parameters * (self.device == "cpu")
            return on_device * (16 * trainable + frozen) / (backend.shard_size or self.processes) + gathered
        if backend.kind == "deepspeed":
            weights = (trainable * width + frozen) / (self.processes if backend.stage == 3 else 1)
            gradients = trainable * width / (self.processes if backend.stage > 1 else 1)
            optimizer = on_device * 16 * trainable / self.processes
            return weights + gradients + optimizer + gathered * (backend.stage == 3)
        # Autocast keeps a narrow copy of each weight, and DDP a second gradient until it is reduced.
        return (16 + 2 * (width == 2) + 4 * (backend.kind == "ddp")) * trainable + frozen

    def activations(self, tokens: int) -> float:
        shape = self.shape
        inner = max(shape.per_layer / shape.hidden - 3 * shape.hidden, 0) / 3  # The MLP's width, roughly.
        per_layer = 16 * shape.hidden + self._width * (10 * shape.hidden + 4 * inner)
        if self.config.train.activation_checkpointing:
            return tokens * (4 * shape.hidden * shape.layers + 2 * per_layer)
        return tokens * per_layer * (shape.layers + 1)

    def needed(self, tokens: int) -> float:
        # The head's summed gradient, and one chunk's or else two half-precision copies.
        head = 8 * self.shape.vocabulary * self.shape.hidden
        logits = min(tokens * self.shape.vocabulary, 2**27) * (self._width + 8 * (self.device == "cuda"))
        activations, train = self.activations(tokens), self.config.train
        if self.config.backend.kind in ("single", "ddp") and (
            tokens >= math.ceil(train.batch_size / self.processes) * train.seq_len
        ):
            # With one pass a step, gradients appear only as activations are freed.
            activations = max(0, activations - 4 * self.shape.trainable)
        return _RUNTIME[self.device] + self.state() + activations + head + logits

    def fits(self, tokens: int) -> bool:
        return self.needed(tokens) <= _USABLE * self.memory

    def least_tokens(self) -> int:
        return (self.config.train.micro_batch_size or 1) * self.config.train.seq_len

    def micro_batch_tokens(self) -> int:
        train, tokens = self.config.train, self.least_tokens()
        most = min(_ENOUGH_TOKENS[self.device], math.ceil(train.batch_size / self.processes) * train.seq_len)
        while not train.micro_batch_size and tokens < most and self.fits(tokens + train.seq_len):
            tokens += train.seq_len
        return tokens

    def having(self, section: str, **values: object) -> "Budget":
        changed = dataclasses.replace(getattr(self.config, section), **values)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **{section: changed}))

    def with_backend(self) -> tuple["Budget", str]:
        """Resolve `backend=auto`, and say why."""
        if self.config.backend.kind != "auto":
            return self, ""
        if self.processes == 1:
            return self.having("backend", kind="single"), "there is one device"
        whole = self.having("backend", kind="ddp")
        sizes = f"{whole.needed(self.least_tokens()) / GB:.1f} GB of each device's {self.memory / GB:.1f}"
        if whole.fits(self.least_tokens()):
            return whole, f"a whole model takes {sizes}"
        return self.having("backend", kind="fsdp"), f"a whole model would take {sizes}"

    def _least(self) -> float:
        return self.needed(self.least_tokens())

    def advice(self) -> str:
        """What to change so that a pass fits: the first few remedies that are enough together."""
        backend = self.config.backend
        sharded = backend.kind == "fsdp" or (backend.kind == "deepspeed" and backend.stage == 3)
        kind = backend.kind if sharded else "fsdp"
        remedies: list[tuple[str, str, dict[str, object]]] = [
            ("train.micro_batch_size=1", "train", {"micro_batch_size": 1}),
            ("train.activation_checkpointing=true", "train", {"activation_checkpointing": True}),
        ]
        if self.processes > 1:
            remedies.append((f"backend={kind}", "backend", {"kind": kind}))
        if self.device == "cuda":
            remedies.append(
                (f"backend={kind} backend.offload=true", "backend", {"kind": kind, "offload": True})
            )
        budget = self
        taken: list[str] = []
        for overrides, section, values in remedies:
            if (tried := budget.having(section, **values))._least() < budget._least():
                budget, taken = tried, [*taken, *overrides.split()]
                if budget.fits(budget.least_tokens()):
                    return f"It should fit with: {' '.join(dict.fromkeys(taken))}"
        # The rest change the result, or the machine.
        others = ["adapter=lora"] * (self.config.adapter.kind != "lora")
        if budget.fits(min(_SHORT_ROW, self.config.train.seq_len)):
            others.append("a shorter train.seq_len")
        if self.device == "cuda":
            others += ["train.precision=bf16"] * (self._width == 4)
            others.append("more devices" + " with backend=fsdp" * (not sharded))
        else:
            others += ["fewer backend.processes"] * (self.processes > 1) + ["a machine with more memory"]
        return f"Use {', '.join(others)} or a smaller model."


def budget(shape: Shape, config: Config, processes: int, device: torch.device, local_ranks: int) -> Budget:
    return Budget(shape, config, processes, device.type, devices.total_memory(device, local_ranks))


def describe(config: Config, processes: int) -> str:
    """The estimate for this machine's kind of device, without loading any weight."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with torch.device("meta"):
        model = load.build(load.Spec.of(config), 0, empty_init=True)
        if config.adapter.kind == "lora":
            lora.add(model, load.Spec.of(config), empty_init=True)
    precision = precisions.fastest_first(config.train.precision, device)[0]
    plan = budget(Shape.of(model), config, processes, device, processes).having("train", precision=precision)
    plan, reason = plan.with_backend()
    tokens = plan.micro_batch_tokens()
    text = (
        f"Memory per device: about {plan.needed(tokens) / GB:.2f} GB of {plan.memory / GB:.1f} GB "
        f"({device.type}), with backend={plan.config.backend.kind}{f' ({reason})' if reason else ''} on "
        f"{processes} process(es), {precision}, and {tokens:,} tokens a pass."
    )
    return text if plan.fits(tokens) else f"{text}\nThat will not fit. {plan.advice()}"
