"""Workers that are forked from a process which has imported their libraries."""

import os
import signal
from unittest import mock

import psutil
import pytest

from hybridrl.cluster import preloading, setup_worker
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.session import ray_session
from tests.cluster import stages
from tests.runs import wait_until

STAGES = {
    name: f"{stages.__name__}:{function}"
    for name, function in (
        ("trainer", "first"),
        ("generator", "second"),
        ("threaded", "with_a_thread"),
    )
}


@pytest.fixture(scope="module")
def session():
    before = psutil.Process().children()
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), ray_session(cpus=2, preload=STAGES):
        yield
    assert psutil.Process().children() == before


@pytest.fixture
def pool(session):
    with ResourcePool(2) as pool:
        yield pool


def test_nothing_is_forked_on_a_machine_with_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(preloading, "_sockets", {})
    monkeypatch.setattr(preloading, "_imported_under", {})
    with preloading.fork_servers(STAGES, {"RAY_TMPDIR": str(tmp_path)}, 1):
        assert not setup_worker.ask(str(tmp_path / "fork-trainer"), [["worker.py"], {}])
    assert (tmp_path / "fork.log").read_text() == ""


def results(pool, function):
    return [process.apply(function).future.result(300) for process in pool.processes]


def test_each_kind_of_process_is_forked_from_its_own_server(pool):
    trainers = results(pool, stages.ran_in)
    generators = results(pool.spawn("generator"), stages.ran_in)
    parent = psutil.Process(pool.processes[0].info.pid).ppid()
    assert trainers == [{"first": parent}] * 2
    assert generators == [{"first": parent, "second": generators[0]["second"]}] * 2
    assert results(pool.spawn_per_node("rewards"), stages.has_torch) == [False]


def test_a_fork_has_the_threads_variables_and_random_state_of_a_new_process(pool):
    one, other = results(pool.spawn("generator"), stages.state)
    assert one["threads"] == max(1, len(os.sched_getaffinity(0)) // 2)
    assert set(one["draws"]).isdisjoint(other["draws"])
    assert one["leads_its_group"]
    assert {"SET_BY_A_LIBRARY", "RAY_JOB_ID", "RAY_RAYLET_PID"} <= one["variables"].keys()


def test_a_stage_that_leaves_a_thread_is_not_forked_from(pool):
    assert [list(each) for each in results(pool.spawn("threaded", 2), stages.ran_in)] == [["first"]]


def test_a_process_that_gets_other_variables_imports_for_itself(pool, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "7")
    assert results(pool.spawn("generator", 2), stages.ran_in) == [{}]


def test_workers_still_start_once_their_servers_are_gone(session):
    with ResourcePool(2) as pool:
        (found,) = results(pool.spawn("generator", 2), stages.ran_in)
        pool.kill("generator")
        preloading.dismiss("generator")
        wait_until(lambda: not psutil.pid_exists(found["second"]))
        assert results(pool.spawn("generator", 2), stages.ran_in) == [{"first": found["first"]}]
    os.kill(found["first"], signal.SIGKILL)
    with ResourcePool(2) as pool:
        assert results(pool, stages.ran_in) == [{}, {}]
