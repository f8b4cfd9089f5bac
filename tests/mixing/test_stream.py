import collections
import itertools
import pickle
import re

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import mixtune

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class SelfSharding(IterableDataset):
    """Divides itself among workers, as torch's manual advises."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = get_worker_info()
        start, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return ({"own": index} for index in range(start, self.size, stride))


def table(column, size):
    return datasets.Dataset.from_dict({column: list(range(size))})


def every_kind():
    return {
        "list": [{"list": index} for index in range(5)],
        "table": table("table", 23),
        "shards": table("shards", 24).to_iterable_dataset(num_shards=4),
        "shuffled": table("shuffled", 20).to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=8),
        "own": SelfSharding(11),
    }


def take(examples, count):
    return list(itertools.islice(examples, count))


@pytest.mark.parametrize("homogeneous", [False, True])
def test_shares_are_exact_and_each_pass_shows_every_example_once(homogeneous):
    sources, weights = every_kind(), {"list": 2, "table": 3, "shards": 2, "shuffled": 2, "own": 1}
    examples = take(mixtune.mix(sources, 6, weights=weights, homogeneous=homogeneous, source_key="from"), 600)
    assert collections.Counter(e["from"] for e in examples) == {name: 60 * w for name, w in weights.items()}
    assert all(example.keys() == {"from", example["from"]} for example in examples)
    assert sources["list"][0] == {"list": 0}
    per_batch = {len({example["from"] for example in examples[at : at + 6]}) for at in range(0, 600, 6)}
    assert per_batch == {1} if homogeneous else min(per_batch) > 1

    for name, size in {"list": 5, "table": 23, "shards": 24, "shuffled": 20, "own": 11}.items():
        seen = collections.Counter()
        for at in range(0, 600, 6):
            seen.update(example[name] for example in examples[at : at + 6] if name in example)
            times = [seen[index] for index in range(size)]
            assert max(times) - min(times) <= 1


@pytest.mark.parametrize("name", ["table", "shuffled"])
def test_every_pass_has_a_fresh_order_and_every_iteration_the_same(name):
    source = every_kind()[name]
    size, mixed = len(list(source)), mixtune.mix({name: source}, 4)
    examples = take(mixed, 3 * size)
    assert len({str(examples[at : at + size]) for at in range(0, 3 * size, size)}) == 3
    assert take(mixed, 3 * size) == examples == take(pickle.loads(pickle.dumps(mixed)), 3 * size)


def test_the_seed_decides_the_order():
    first, second = (take(mixtune.mix({"a": range(50)}, 4, seed=seed), 50) for seed in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(50))


def test_a_mixed_batch_spreads_its_sources_over_the_ranks():
    examples = take(mixtune.mix({"a": [0], "b": [1]}, 8), 8 * 2000)
    assert np.abs(np.reshape(examples, (-1, 8)).mean(axis=0) - 0.5).max() < 0.05


def test_planning_ahead_loses_nothing_at_its_seams():
    examples = take(mixtune.mix({"a": range(9000), "b": range(9000, 12_000)}, 12), 12_000)
    assert sorted(examples) == list(range(12_000))


@pytest.mark.parametrize("homogeneous", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_the_stream_is_the_same_for_any_number_of_workers(workers, homogeneous):
    mixed = mixtune.mix(every_kind(), 6, weights=[1, 2, 2, 2, 1], homogeneous=homogeneous)
    batches = take(DataLoader(mixed, batch_size=3, num_workers=workers, collate_fn=list), 100)
    assert list(itertools.chain(*batches)) == take(mixed, 300)


class FirstWorkerOnly(IterableDataset):
    def __iter__(self):
        return iter(table("a", 8).to_iterable_dataset(num_shards=2) if get_worker_info().id == 0 else ())


def test_hiding_the_worker_from_the_sources_is_still_needed():
    assert len(list(DataLoader(FirstWorkerOnly(), num_workers=2))) == 4


@pytest.mark.parametrize(
    ("sources", "options", "expected"),
    [
        ({"a": range(90), "b": range(10)}, {}, [0.9, 0.1]),
        ({"a": range(90), "b": range(10)}, {"alpha": 0.5}, [0.75, 0.25]),
        ({"a": range(90), "b": range(10)}, {"alpha": 0.5, "weights": {"b": 3}}, [0.5, 0.5]),
        ({"a": range(90), "b": range(10)}, {"weights": np.array([1, 4])}, [0.2, 0.8]),
        ({"a": range(90), "b": SelfSharding(3)}, {"alpha": 0.5, "sizes": {"b": 10}}, [0.75, 0.25]),
        ({"a": range(90), "b": SelfSharding(3)}, {"sizes": [1, 3]}, [0.25, 0.75]),
        ({"a": range(90), "b": SelfSharding(3), "c": []}, {"alpha": 1, "weights": [1, 0, 0]}, [1]),
    ],
)
def test_shares(sources, options, expected):
    assert list(mixtune.mix(sources, 4, **options).shares.values()) == pytest.approx(expected)


def test_equal_shares_for_want_of_a_length_are_announced(capsys):
    assert mixtune.mix({"a": range(90), "b": SelfSharding(3)}, 4).shares == {"a": 0.5, "b": 0.5}
    assert "shares are equal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": {}}, "datasets must be a dict"),
        ({"datasets": [range(3)]}, "datasets must be a dict"),
        ({"datasets": {"a": "a.txt"}}, "datasets['a'] is a str"),
        ({"datasets": {"a": datasets.DatasetDict()}}, "datasets['a'] is a DatasetDict"),
        ({"datasets": {"a": None}}, "datasets['a'] is a NoneType"),
        ({"datasets": {"a": []}}, "datasets['a'] is empty"),
        ({"global_batch_size": 0}, "global_batch_size must be"),
        ({"global_batch_size": 2.5}, "global_batch_size must be"),
        ({"seed": None}, "seed must be"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"alpha": 0.5}, "Add sizes={'stream': ...}"),
        ({"sizes": {"list": 4}}, "Add sizes={'stream': ...}"),
        ({"sizes": {"stream": 0}}, "sizes['stream'] is 0"),
        ({"weights": {"list": -1}}, "weights['list'] must be"),
        ({"weights": {"list": float("nan")}}, "weights['list'] must be"),
        ({"weights": {"steam": 1}}, "weights: there is no source 'steam'. Did you mean 'stream'?"),
        ({"weights": [0, 0]}, "weights are all 0"),
        ({"weights": [1]}, "weights has 1 numbers for 2 datasets"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    arguments = {"datasets": {"list": range(3), "stream": SelfSharding(3)}, "global_batch_size": 2}
    with pytest.raises(ValueError, match=re.escape(message)):
        mixtune.mix(**arguments | options)


@pytest.mark.parametrize(
    ("source", "key", "message"),
    [
        (SelfSharding(0), None, "datasets['a'] is empty"),
        (iter([1, 2, 3]), None, "datasets['a'] ended and cannot be read again"),
        (range(3), "from", "source_key needs dicts"),
        (SelfSharding(3), "own", "would overwrite a column"),
    ],
)
def test_faults_that_show_only_on_reading_are_named(source, key, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        take(mixtune.mix({"a": source}, 2, source_key=key), 10)
