import pytest

from mixtune.launch.launchers.ray.train import cpus_per_worker

HEAD = {"CPU": 2.0}


@pytest.mark.parametrize(
    ("nodes", "workers", "use_gpu", "shared", "cpus"),
    [
        ([{"CPU": 16.0, "GPU": 1.0}], 1, True, False, 16),
        ([{"CPU": 7.0}], 2, False, False, 3),
        ([HEAD, {"CPU": 192.0, "GPU": 8.0}], 8, True, True, 8),
        ([HEAD, {"CPU": 48.0, "GPU": 4.0}, {"CPU": 4.0, "GPU": 1.0}], 5, True, True, 3),
        ([{"CPU": 2.0, "GPU": 4.0}], 4, True, True, 0),
        ([{"CPU": 2.0, "GPU": 4.0}], 4, True, False, 0),
        ([HEAD], 16, True, True, 1),
        ([HEAD, {"CPU": 64.0}], 2, False, True, 1),
    ],
)
def test_workers_ask_for_cpus_that_fit_beside_every_gpu(nodes, workers, use_gpu, shared, cpus):
    assert cpus_per_worker(nodes, workers, use_gpu, shared) == cpus
