"""Check that an export matches the model that it was made from, without holding both in memory."""

from importlib import resources
from typing import Any

import torch

from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import JobFailed
from mixtune.models import load, precision
from mixtune.models.compiler import differ

_TOKENS, _CHARACTERS = 48, 2000


def sample_ids(tokenizer: Tokenizer, spec: load.Spec) -> list[int]:
    """The ids of a text that ships with mixtune. The user's data would be published with the model."""
    text = (resources.files("mixtune") / "sample/logbook.txt").read_text("utf-8")[:_CHARACTERS]
    ids = [*tokenizer.description.start_ids, *tokenizer.engine.encode([text], False)[0].tolist()]
    return ids[: min(_TOKENS, load.locate(spec.model).context or _TOKENS)]


class ExportCheck:
    def __init__(self, model: Any, tokenizer: Tokenizer, spec: load.Spec) -> None:
        self._tokenizer = tokenizer.description
        self.ids = torch.tensor(sample_ids(tokenizer, spec))
        self.predicted, self._sketches = precision.predictions(model, self.ids), _sketches(model)

    def check(self, export: Any, dtype: str, tokenizer: Tokenizer | None = None) -> float:
        """`export` was read back in fp32. Returns how far (KL) its predictions are from the model's."""
        if tokenizer and tokenizer.description != self._tokenizer:
            raise JobFailed("the export's tokenizer differs from the model's, so nothing was written.")
        actual, tolerance = _sketches(export), 1e-6 if dtype == "fp32" else 0.03
        expected = self._sketches
        wrong = [
            name
            for name in sorted(actual.keys() | expected.keys())
            if name not in actual or name not in expected or differ(actual[name], expected[name], tolerance)
        ]
        error = precision.divergence(self.predicted, precision.predictions(export, self.ids))
        if wrong or error > precision.HARMLESS:
            how = f"adds about {error:.2f} to the model's loss"
            if wrong:
                how = f"changes {', '.join(wrong[:3])}"
            hint = "" if dtype == "fp32" else " Set export.dtype=fp32."
            raise JobFailed(f"an export in {dtype} {how}, so nothing was written.{hint}")
        return max(0.0, error)


@torch.no_grad()
def _sketches(model: Any) -> dict[str, torch.Tensor]:
    """Each matrix times a few fixed random vectors, which any misplaced row or column changes."""

    def sketch(value: torch.Tensor) -> torch.Tensor:
        if value.ndim < 2:
            return value.clone()
        return value @ torch.randn(value.shape[-1], 4, generator=torch.Generator().manual_seed(0))

    return {name: sketch(value) for name, value in model.named_parameters(remove_duplicate=False)}
