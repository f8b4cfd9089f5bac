"""Every command in the manual composes, and every link in it leads somewhere."""

import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from support import ROOT, read_pipeline

from mixtune.config import compose

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
            if line.startswith("mixtune ") and "[" not in line.split()[1]:
                yield pytest.param(page, shlex.split(line, comments=True)[1:], id=f"{page.stem}: {line[:60]}")


def one_job(override):
    """Of a sweep's values, the first."""
    (parsed,) = OverridesParser.create().parse_overrides([override])
    if parsed.is_interval_sweep():
        return f"{parsed.key_or_group}={parsed.value().start}"
    if parsed.is_sweep_override():
        return f"{parsed.key_or_group}={next(parsed.sweep_iterator(Transformer.encode))}"
    return override


@pytest.mark.parametrize(("page", "words"), list(commands()))
def test_command_composes(tmp_path, page, words):
    # The page's own YAML files, or else stand-ins for the files that its commands name.
    sources = "sources: {plays: {path: a.txt}, maths: {path: b.txt}, chat: {path: c.txt}}"
    files = dict.fromkeys(["mixture/mine.yaml", "mixture/best.yaml"], sources)
    for block in blocks(page, "yaml"):
        if named := re.match(r"# \w+/(\w+/\w+\.yaml)", block):
            files[named[1]] = block
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    words += ["pipeline=align"] if "outputs/align" in words and "task=chat" not in words else []
    folders = compose.search_folders(tmp_path)
    overrides = list(map(one_job, compose.clean([word for word in words if "=" in word], folders)))
    if "pipeline=align" in words:
        assert len(read_pipeline(tmp_path, overrides, folders)) == 4
        return
    config = compose.compose(overrides, tmp_path)
    assert config.task == next((word[5:] for word in words if word.startswith("task=")), "run")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
