"""Keep packed examples apart in a hybrid's convolutions and recurrences, as in Qwen3.5, LFM2 and Jamba.

Such a mixer is called on stacks of examples of about one length, padded on the right, where nothing real
comes after the padding. The rest of its layer still sees no padding.
"""

from contextlib import ExitStack
from typing import Any

import torch

from mixtune.models import load

Tensor = torch.Tensor


def of(model: Any) -> list[tuple[Any, Any]]:
    """The (layer, mixer) pairs. Every known mixer starts with a short convolution."""
    return [
        (layer, module)
        for layer in load.layers(model)
        for module in layer.children()
        if any(isinstance(part, torch.nn.Conv1d) for part in module.children())
    ]


def keep_apart(model: Any) -> ExitStack:
    """Until the result is closed, the mixers follow the `packed_layout` that their layers are given."""
    undo = ExitStack()
    for layer, mixer in of(model):
        mixer.forward = stacked = _Stacked(mixer.forward)
        undo.callback(delattr, mixer, "forward")
        # Hook the layer, as not every layer passes the layout on to its mixer.
        undo.enter_context(layer.register_forward_pre_hook(stacked.note_layout, with_kwargs=True))
    return undo


class _Stacked:
    def __init__(self, forward: Any) -> None:
        self._forward, self._layout = forward, None

    def note_layout(self, layer: Any, inputs: Any, options: dict[str, Any]) -> None:
        self._layout = options.get("packed_layout")

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        layout = self._layout  # It stays for the backward pass, in which a checkpointed layer runs again.
        options.pop("packed_layout", None)
        if layout is None:
            return self._forward(hidden_states, *others, **options)
        shapes, gathered, back = layout.stacks
        sizes = [rows * width for rows, width in shapes]
        stacks = hidden_states.squeeze(0).index_select(0, gathered).split(sizes)
        outputs = [
            self._forward(stack.unflatten(0, shape), *others, **options).flatten(0, 1)
            for stack, shape in zip(stacks, shapes, strict=True)
        ]
        return torch.cat(outputs).index_select(0, back)[None]
