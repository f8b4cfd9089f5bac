import csv
import html.parser
import random
import shlex

import pytest
from scipy.stats import ttest_ind
from written_runs import add_predictions, add_steps, finished_run, make_config, start_run

from mixtune import files
from mixtune.config.tasks import Report
from mixtune.errors import UserError
from mixtune.report import comparison, mixture
from mixtune.report.output import write
from mixtune.report.runs import find_runs
from mixtune.runs.folder import RunFolder


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]

    def handle_data(self, text):
        self.texts.append(text)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def grid(root, losses):
    """One finished run for each learning rate and each of its losses, which stand for seeds."""
    for lr, by_seed in losses.items():
        for seed, loss in enumerate(by_seed):
            command = ["mixtune", "model=mine", f"train.lr={lr}", f"seed={seed}"]
            finished_run(root / f"{lr}-{seed}", make_config(seed=seed, train={"lr": lr}), loss, command)


def compared(root, **keys):
    return comparison.compare(find_runs([root]), Report(**keys))


def test_runs_are_ranked_with_their_spread_and_noise_is_named(tmp_path, capsys):
    grid(tmp_path / "sweep", {0.1: [3.0, 3.1, 3.2], 0.2: [2.0, 2.1, 2.2], 0.3: [2.05, 2.15, 2.25]})
    start_run(tmp_path / "sweep/broken", make_config()).update_summary(status="failed", error="it diverged")
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "# train.lr seeds eval/loss against best web maths"
    assert lines[2:5] == [
        "1 0.2 3 2.1000 ± 0.1000 best 2.1000 3.1000",
        "2 0.3 3 2.1500 ± 0.1000 +0.0500 within noise 2.1500 3.1500",
        "3 0.1 3 3.1000 ± 0.1000 +1.0000 3.1000 4.1000",
    ]
    assert "Its lead over 1 of the 2 others is within the noise of seeds." in lines
    assert "Not ranked: broken: failed (it diverged)" in lines
    rows = read_csv(tmp_path / "out/report.csv")
    assert [row["rank"] for row in rows] == [*"111222333", ""]
    expected = {"train.lr": "0.2", "seed": "1", "eval/loss": "2.1", "share/web/realised": "0.5"}
    assert expected.items() <= rows[1].items()
    page = Page(tmp_path / "out/report.html")
    assert "mixtune model=mine train.lr=0.2 seed=1" in page.texts
    assert page.tags.count("polyline") == 3 * len(["eval/loss", "web", "maths", "training loss"])
    assert not {"src", "href"} & set(page.attributes)


def test_one_seed_is_not_called_a_result_even_when_it_was_run_twice(tmp_path, capsys):
    grid(tmp_path / "a", {0.1: [3.0], 0.2: [2.0]})
    grid(tmp_path / "b", {0.1: [3.0], 0.2: [2.0]})
    write(Report(), [tmp_path / "*"], RunFolder(tmp_path / "out"))
    output = capsys.readouterr().out
    assert "One seed cannot tell" in output
    assert "beyond the noise" not in output


def test_the_noise_test_is_welchs():
    generator, answers = random.Random(0), []
    for _ in range(200):
        first, second = (
            [generator.gauss(mean, spread) for _ in range(generator.randint(2, 6))]
            for mean, spread in ((0, 1), (generator.uniform(-4, 4), generator.uniform(0.1, 3)))
        )
        answers.append(comparison.differ(first, second))
        assert answers[-1] == (ttest_ind(first, second, equal_var=False).pvalue < 0.05)
    assert set(answers) == {True, False}
    assert comparison.differ([1.0, 1.0], [1.0, 1.0]) is False


def test_what_varied_is_found_in_the_config_when_the_commands_are_alike(tmp_path):
    finished_run(tmp_path / "a", make_config(train={"seq_len": 8}), 1.0)
    finished_run(tmp_path / "b", make_config(train={"seq_len": 16}, tracking={"experiment": "other"}), 2.0)
    assert [group.name for group in compared(tmp_path).groups] == ["train.seq_len=8", "train.seq_len=16"]


def test_a_free_key_splits_a_group_only_when_nothing_else_does(tmp_path):
    finished_run(tmp_path / "a", make_config(seed=0))
    finished_run(tmp_path / "b", make_config(seed=1, train={"micro_batch_size": 1}))
    assert [len(group.runs) for group in compared(tmp_path).groups] == [2]
    finished_run(tmp_path / "c", make_config(seed=0, train={"micro_batch_size": 1}))
    assert [len(group.runs) for group in compared(tmp_path).groups] == [1, 2]


def test_the_metric_sets_the_direction_and_a_wrong_one_is_refused(tmp_path):
    for lr, accuracy in ((0.1, 0.6), (0.2, 0.9)):
        add_predictions(finished_run(tmp_path / str(lr), make_config(train={"lr": lr})), [], accuracy)
    assert compared(tmp_path, metric="predictions/accuracy").groups[0].name == "train.lr=0.2"
    assert compared(tmp_path, metric="predictions/accuracy", goal="min").groups[0].name == "train.lr=0.1"
    with pytest.raises(UserError, match="Did you mean 'predictions/accuracy'"):
        compared(tmp_path, metric="prediction/accuracy")
    with pytest.raises(UserError, match=r"no run in .*report\.runs"):
        compared(tmp_path / "nothing")


def test_runs_on_different_holdouts_are_not_passed_off_as_comparable(tmp_path, capsys):
    finished_run(tmp_path / "a", make_config(["web", "maths"], train={"eval_sources": ["web"]}))
    finished_run(tmp_path / "b", make_config(["web", "code"], train={"eval_sources": ["web"]}))
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))
    assert "not comparable" not in capsys.readouterr().out
    finished_run(tmp_path / "c", make_config(["web", "code"]))
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))
    assert "not comparable" in capsys.readouterr().out


def test_users_text_stays_text_and_secrets_stay_out(tmp_path, monkeypatch):
    secret = "s3cret<&>value"
    monkeypatch.setenv("SOME_TOKEN", secret)
    markup = '"><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}'
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    for index, system in enumerate(["=cmd()", markup]):
        config = make_config([markup, "=1+1"])
        config.mixture.sources["=1+1"].system = system
        folder = finished_run(tmp_path / f"={index}", config, command=["mixtune", markup])
        outputs = [markup, *formulas, f"my key is {secret}"]
        add_predictions(folder, [{"id": text, "output": text, "label": text} for text in outputs])
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))

    page = Page(tmp_path / "out/report.html")
    assert not {"script", "img"} & set(page.tags)
    assert "onerror" not in page.attributes
    assert {markup, "=1+1", "my key is ***", shlex.join(["mixtune", markup])} <= set(page.texts)
    assert "s3cret" not in "".join(file.read_text() for file in (tmp_path / "out").iterdir())
    predictions, runs = (read_csv(tmp_path / "out" / name) for name in ("predictions.csv", "report.csv"))
    assert [row["output"] for row in predictions[:7]] == [markup, *(f"'{formula}" for formula in formulas)]
    assert runs[0]["mixture.sources.=1+1.system"] == "'=cmd()"
    cells = [cell for row in predictions + runs for pair in row.items() for cell in pair]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_the_command_reads_outputs_by_default(mixtune, tmp_path):
    grid(tmp_path / "outputs/sweep", {0.1: [3.0], 0.2: [2.0]})
    assert "Lowest eval/loss: train.lr=0.2." in mixtune("task=report")
    assert len(list(tmp_path.glob("outputs/*/report.html"))) == 1


@pytest.mark.parametrize(
    ("last", "verdict", "ranks"),
    [
        (0.7, "A tie: all 3 have the same eval/loss.", "111"),
        (0.9, "Lowest eval/loss, in a tie: train.lr=", "113"),
    ],
)
def test_an_exact_tie_is_no_lead(tmp_path, capsys, last, verdict, ranks):
    grid(tmp_path / "sweep", {0.1: [0.7] * 2, 0.2: [0.7] * 3, 0.3: [last] * 2})
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))
    printed = capsys.readouterr().out
    assert "".join(line[0] for line in printed.splitlines()[2:5]) == ranks
    assert verdict in printed
    assert "Its lead" not in printed and printed.count("tied for best") == ranks.count("1")
    assert {row["train.lr"]: row["rank"] for row in read_csv(tmp_path / "out/report.csv")}["0.3"] == ranks[2]


DAMAGE = {
    "zeroed": lambda data: bytes(len(data)),
    "cut": lambda data: data[: len(data) // 2],
    "NUL at the end": lambda data: data + bytes(64),
    "a line of NUL": lambda data: data + bytes(64) + b"\n",
    "not UTF-8": lambda data: b"\xff" + data[1:],
    "other JSON": lambda data: b"[7]\n",
    "keys changed": lambda data: (
        data.replace(b's"', b'z"').replace(b"s:", b"z:").replace(b'"step', b'"stop').replace(b'"id', b'"if')
    ),
}


@pytest.mark.parametrize(
    "name", ["summary.json", "config.yaml", "plan.json", "metrics.jsonl", "predictions.jsonl"]
)
def test_a_damaged_file_is_named_and_the_other_runs_are_ranked(tmp_path, capsys, name):
    for kind, damage in DAMAGE.items():
        if (name, kind) == ("metrics.jsonl", "cut"):
            continue  # So it looks while it is written.
        grid(tmp_path / kind, {0.1: [3.0], 0.2: [2.0]})
        folder = RunFolder(tmp_path / kind / "0.1-0")
        add_predictions(folder, [{"id": index, "output": "x"} for index in range(3)])
        (folder.path / name).write_bytes(damage((folder.path / name).read_bytes()))
        write(Report(), [tmp_path / kind], RunFolder(tmp_path / "out"))
        assert str(folder.path / name) in capsys.readouterr().err, kind
        assert len(read_csv(tmp_path / "out/report.csv")) == (2 if name.endswith(".jsonl") else 1)


def test_a_training_that_the_first_release_marked_failed_over_an_inference_is_ranked(tmp_path):
    finished_run(tmp_path / "run", make_config()).update_summary(status="failed", metrics={"step": 4})
    assert len(compared(tmp_path).runs) == 1


def test_shares_and_passes_are_drawn_by_step_beside_what_the_pilot_found(tmp_path):
    folder = finished_run(tmp_path / "run", make_config(["web", "<b>", "junk"]))
    plan = folder.plan()
    plan["stages"] = [
        {"last_step": 30, "shares": {"web": 1.0, "<b>": 0.0, "junk": 0.0}},
        {"last_step": 40, "shares": {"web": 0.5, "<b>": 0.5, "junk": 0.0}},
    ]
    for name, epochs in {"web": 0.7, "<b>": 3.0, "junk": 0.0}.items():
        plan["sources"][name]["epochs"] = epochs
    found = {"curve": [[0, 4], [1, 3], [2, 3.5]], "passes": 1.2, "effects": {"web": 0.25, "junk": -0.5}}
    files.write_json(folder.plan_file, plan | {"pilot": {"targets": {"<b>": found}}})
    assert mixture.passes(plan).T.tolist() == [pytest.approx([0, 0.6, 0.7]), [0, 0, 3], [0, 0, 0]]
    write(Report(), [tmp_path], RunFolder(tmp_path))
    page = Page(tmp_path / "report.html")
    assert "b" not in page.tags and page.tags.count("path") == 2 + 2 + 1
    # The band of '<b>' is empty for three quarters of the run, then fills the upper half.
    assert 'd="M44.0,8.0 242.0,8.0 242.0,8.0 308.0,8.0 308.0,88.0 242.0,88.0 242.0,8.0 44.0,8.0"' in (
        (tmp_path / "report.html").read_text()
    )
    (said,) = (
        text for text in page.texts if text.startswith("<b>: repeats stopped paying after about 1.2 passes")
    )
    assert said.endswith("in a trial on each of these: web (-0.250), junk (+0.500).")


def test_runs_are_shown_beside_the_untrained_model_and_the_majority_class(tmp_path, capsys):
    for name, rate, after in (("a/small", 0.1, 1.5), ("a/small", 0.2, 1.0), ("a/large", 0.1, 1.2)):
        config = make_config(model={"name": name}, train={"lr": rate})
        folder = start_run(
            tmp_path / f"{after}", config, ["mixtune", f"model.name={name}", f"train.lr={rate}"]
        )
        add_steps(folder, [0], 2.0 if "small" in name else 1.8)
        metrics = add_steps(folder, [1], after) | {
            "eval/loss/maths": 3.5,
            "predictions_before/accuracy": 0.25,
        }
        folder.update_summary(status="finished", metrics=metrics)
        add_predictions(folder, [], accuracy=5 / 6)
    write(Report(), [tmp_path], RunFolder(tmp_path / "out"))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "# model.name train.lr seeds eval/loss against best web maths predictions/accuracy"
    assert lines[5:8] == [
        "before training model.name=a/small 2.0000 2.0000 3.0000 0.2500",
        "before training model.name=a/large 1.8000 1.8000 2.8000 0.2500",
        "majority class - - - 0.6667",
    ]
    assert any(line.endswith("higher than before training on maths (3.0000 to 3.5000).") for line in lines)
    assert "majority class" in Page(tmp_path / "out/report.html").texts
