"""`mixtune.mix` inside the stock `transformers.Trainer`, on two real processes."""

import collections
import json
import os
import socket
import sys

import forked
import pytest
from mixing import stock_trainer
from mixing.stock_trainer import CASES, PER_DEVICE, RANKS, SIZES, STEPS, WEIGHTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank saw in every case. One launch serves them all."""
    folder = tmp_path_factory.mktemp("trainer")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # What torchrun would set, without the seconds that it and each rank take to import torch.
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    shared |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    command = [sys.executable, "-m", stock_trainer.__name__, str(folder)]
    processes = [
        forked.popen(command, env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(RANKS)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_step_is_one_source_and_no_example_is_lost_or_shared(ranks, case):
    mode, _, accumulation = case
    first, second = (rank[str(case)] for rank in ranks)
    assert first["world_size"] == RANKS and first["weights"] == second["weights"]
    assert first["loader"] == ("DataLoaderShard" if mode == "sharded" else "DataLoaderDispatcher")
    assert len(first["widths"]) > 1 or mode == "dispatched"

    seen = [collections.Counter() for _ in SIZES]
    steps = collections.Counter()
    for left, right in zip(first["steps"], second["steps"], strict=True):
        assert len(left) == len(right) == PER_DEVICE * accumulation
        (source,) = {source for source, _ in left + right}
        name = list(SIZES)[source]
        steps[name] += 1
        # No example comes again, on either rank, until all of its source's have come.
        seen[source].update(index for _, index in left + right)
        times = [seen[source][index] for index in range(SIZES[name])]
        assert max(times) - min(times) <= 1
    assert steps == {name: STEPS * weight // sum(WEIGHTS.values()) for name, weight in WEIGHTS.items()}
    assert [len(examples) for examples in seen] == list(SIZES.values())


def test_neither_the_mode_nor_the_workers_change_what_a_rank_sees(ranks):
    for rank in ranks:
        for case in CASES:
            assert rank[str(case)]["steps"] == rank[str(("sharded", 0, case[2]))]["steps"]


def test_a_resumed_trainer_sees_the_rest_of_the_stream(ranks):
    for rank in ranks:
        assert rank["resumed"]["steps"] == rank["unbroken"]["steps"][10:]
