"""Where an export goes, and which files it has. It replaces an earlier export there, and nothing else."""

from dataclasses import dataclass
from pathlib import Path

from mixtune import files
from mixtune.config.tasks import Export
from mixtune.config.training import Model
from mixtune.errors import UserError

FORMAT_VERSION = 1
RECORD, VERSION_KEY = "mixtune_export.json", "mixtune.format_version"  # In a folder, and in a GGUF file.
_METADATA_BYTES = 2**26  # More than any vocabulary takes, after which llama-quantize puts that key.
CARD, MODELFILE = "README.md", "Modelfile"


@dataclass
class ExportJob:
    export: Export
    model: Model
    path: Path
    run: Path | None  # The run that trained the model.
    step: int | None  # The step, if the model is a checkpoint.


def path_of(export: Export, folder: Path, step: int | None) -> Path:
    stem = f"step-{step:06d}" if step else "model"
    name = f"{stem}-{export.dtype}.gguf" if export.format == "gguf" else f"{stem}-{export.dtype}"
    return Path(export.path or folder / "export" / name)


def beside(gguf: Path) -> dict[str, Path]:
    """The files that go with a GGUF file, by their names in a repository."""
    return {CARD: gguf.with_suffix(".card.md"), MODELFILE: gguf.with_suffix(".Modelfile")}


def contents(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {path.name: path, **beside(path)}
    return {str(file.relative_to(path)): file for file in sorted(path.rglob("*")) if file.is_file()}


def write_record(folder: Path) -> None:
    record = {"format_version": FORMAT_VERSION, "files": [*contents(folder), RECORD]}
    files.write_json(folder / RECORD, record)


def check_free(path: Path, source: Path) -> None:
    if source.resolve().is_relative_to(path.resolve()):
        raise UserError(f"export.path: {path} holds the model that is exported. Choose another.")
    if foreign := _foreign(path):
        raise UserError(
            f"export.path: mixtune did not write {foreign[0]}, and will not replace it. Choose another."
        )


def _foreign(path: Path) -> list[Path]:
    if path.is_dir():
        ours = files.read_json(path / RECORD).get("files", ()) if (path / RECORD).exists() else ()
        return [file for name, file in contents(path).items() if name not in ours]
    if path.is_file():
        with path.open("rb") as file:
            return [] if VERSION_KEY.encode() in file.read(_METADATA_BYTES) else [path]
    return [file for file in beside(path).values() if path.suffix == ".gguf" and file.exists()]
