"""Worker groups on real Ray, with three CPU devices on however many cores."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import ray
import torch

from hybridrl import Batch, Episode, InputError, ResourcePool, Worker, WorkerGroup
from hybridrl.cluster import logs, network, watchdog
from hybridrl.cluster.session import ray_session
from hybridrl.cluster.worker import Heartbeat, Phase
from hybridrl.core.errors import WorkerError, WorkerLostError
from hybridrl.core.processes import waiting_for_peer
from tests.cluster.workers import EchoGroup, EchoWorker
from tests.runs import wait_until


def batch_of(groups):
    """Each group is a list of its rows' lengths."""
    rows = [(group, length) for group, lengths in enumerate(groups) for length in lengths]
    return Batch.of(
        [
            Episode.of([row] * n, [0] + [1] * (n - 1), group=group, response=str(row))
            for row, (group, n) in enumerate(rows)
        ]
    )


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with ray_session(cpus=3):
        yield


class TestOnOnePool:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
            with ResourcePool(3, timeout_s=60) as pool:
                yield pool

    @pytest.fixture(scope="class")
    @classmethod
    def group(cls, pool):
        group = EchoGroup(pool, EchoWorker, factor=10)
        group.ready.result()
        return group

    def test_ranks_share_a_process_group(self, group):
        assert group.broadcast(EchoWorker.sum_of_ranks).result() == [3, 3, 3]

    def test_roles_on_a_device_share_its_process(self, pool, group):
        pids = group.broadcast(EchoWorker.pid).result()
        assert EchoGroup(pool, EchoWorker).broadcast(EchoWorker.pid).result() == pids
        assert len({*pids, os.getpid()}) == 4

    @pytest.mark.parametrize("groups", [[], [[5]], [[2, 60]], [[3, 4], [50], [2, 2, 9], [7], [8]]])
    def test_scatter_takes_any_number_of_rows_and_keeps_their_order(self, group, groups):
        batch = batch_of(groups)
        result = group.scale(batch, 3).result()
        assert result["response"] == batch["response"]
        assert result["length"].tolist() == batch["length"].tolist()
        assert result["scaled"].tolist() == (batch["tokens"] * 10 + 3).tolist()

    def test_a_group_stays_together_unless_ranks_would_idle(self, group):
        ranks = group.scale(batch_of([[9] * 4] * 3), 0).result()["rank"].view(3, 4)
        assert sorted(set(each.tolist()).pop() for each in ranks) == [0, 1, 2]
        assert torch.equal(ranks, ranks[:, :1].expand(3, 4))
        alone = group.scale(batch_of([[9] * 6]), 0).result()["rank"]
        assert alone.bincount().tolist() == [2, 2, 2]

    def test_a_subclass_that_was_defined_on_the_spot_runs_its_own_method(self, pool):
        class Other(EchoWorker):
            def pid(self):
                return -self.rank

            def greet(self):
                raise KeyError("hello")

        group = EchoGroup(pool, Other)
        assert group.broadcast(EchoWorker.pid).result() == [0, -1, -2]
        with pytest.raises(WorkerError, match=r'test_groups.py", line \d+, in greet\s+raise Key'):
            group.call(0, EchoWorker.greet).result()

    def test_an_exception_comes_with_its_rank_and_traceback(self, group):
        with pytest.raises(WorkerError, match=r"(?s)echo rank 2 on .*in fail_on.*no good"):
            group.broadcast(EchoWorker.fail_on, 2).result()

    def test_prints_come_with_their_rank(self, group, capsys):
        group.broadcast(EchoWorker.greet).result()
        assert sorted(capsys.readouterr().err.splitlines()) == [
            f"[echo rank {rank}] hello" for rank in range(3)
        ]

    def test_trainers_run_with_expandable_segments(self, group):
        (value,) = set(group.broadcast(EchoWorker.variable, "PYTORCH_CUDA_ALLOC_CONF").result())
        assert value == "max_split_size_mb:64,expandable_segments:True"

    def test_a_spawned_rank_that_died_restarts_alone(self, pool):
        class Replica(Worker):
            def pid(self):
                return os.getpid()

        spawned = pool.spawn("replica", 3)
        spawned.allow_restarts()
        group = WorkerGroup(spawned, Replica)
        os.kill(pid := group.call(0, Replica.pid).result(), signal.SIGKILL)
        with pytest.raises(WorkerLostError, match=r"replica rank 0 .* died"):
            group.call(0, Replica.pid).result()
        assert len(pool.run_in_every_process(os.getpid)) == 3
        group.restart(0).result()
        assert group.call(0, Replica.pid).result() != pid
        pool.kill("replica")

    def test_the_network_check_names_who_cannot_reach_whom(self, pool, monkeypatch):
        pool._check_network(20, restarting=False)
        monkeypatch.setattr(network, "unreachable", lambda *_: dict.fromkeys("abcdef", "timed out"))
        with pytest.raises(InputError, match=r"cannot reach d: timed out.\n2 more pairs fail"):
            pool._check_network(20, restarting=False)

    def test_devices_that_are_taken_are_reported_and_not_waited_for(self, pool):
        with pytest.raises(WorkerLostError, match="needs 2 CPUs, and only 0 of the cluster's 3"):
            ResourcePool(2, timeout_s=1)


@pytest.mark.parametrize(
    ("devices", "kind", "message"),
    [(8, "cpu", "cluster.devices=8, but the Ray cluster has 3 CPUs"), (99, "cuda", "GPUs")],
)
def test_more_devices_than_exist_are_refused(devices, kind, message):
    with pytest.raises(InputError, match=message):
        ResourcePool(devices, kind)
    assert ray.is_initialized()


@pytest.mark.parametrize(("chosen", "expected"), [(None, "/cache/cuda"), ("/mine", "/mine")])
def test_a_gpu_workers_driver_keeps_its_cache_out_of_the_home_folder(chosen, expected):
    def set_up():
        os.environ.pop("CUDA_CACHE_PATH", None)
        os.environ.update(XDG_CACHE_HOME="/cache", **{"CUDA_CACHE_PATH": chosen} if chosen else {})

    with ResourcePool(1) as pool:
        pool.run_in_every_process(set_up)
        pool.device_type = "cuda"
        pool._wait(pool._configure([(each, [each]) for each in pool.processes]))
        found = pool.run_in_every_process(lambda: os.environ.get("CUDA_CACHE_PATH"))
    assert [path for _, path in found] == [expected]


class TestFailures:
    @pytest.fixture
    def group(self):
        with ResourcePool(2, timeout_s=3) as pool:
            group = EchoGroup(pool, EchoWorker)
            group.ready.result()
            pids = group.broadcast(EchoWorker.pid).result()
            processes = [psutil.Process(pid) for pid in pids]
            yield group, pids
        wait_until(lambda: not any(process.is_running() for process in processes), 30)

    def test_the_rank_that_died_is_named_and_not_its_peer(self, group):
        group, pids = group
        pending = group.broadcast(EchoWorker.dawdle_on, 1)
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(
            WorkerLostError, match=rf"echo rank 1 on \S+ \(pid {pids[1]}\) died"
        ) as error:
            pending.result()
        assert re.search(r"Ray says: The actor .*(process has died|unavailable)", str(error.value))

    def test_a_stopped_rank_is_named(self, group):
        group, pids = group
        os.kill(pids[1], signal.SIGSTOP)
        with pytest.raises(WorkerLostError, match=r"echo rank 1 on .* does not answer") as error:
            group.broadcast(EchoWorker.sum_of_ranks).result()
        assert "rank 0" not in str(error.value)

    def test_progress_is_no_hang_and_a_late_rank_is_shown_with_its_stack(self, group):
        group, _ = group
        assert group.broadcast(EchoWorker.work_slowly_on, 1, 7).result() == [1, 1]
        with pytest.raises(WorkerLostError, match=r"(?s)rank 0 .* is late.*time.sleep") as error:
            group.broadcast(EchoWorker.dawdle_on, 0).result()
        assert "rank 1" not in str(error.value)

    def test_a_rank_that_only_logs_is_late_even_beside_a_busy_one(self, group):
        group, _ = group
        with pytest.raises(WorkerLostError, match=r"(?s)rank 1 .* is late.*complain_on") as error:
            group.broadcast(EchoWorker.complain_on, 1).result()
        assert "rank 0" not in str(error.value)

    @pytest.mark.slow
    def test_a_rank_that_is_stuck_in_c_code_is_shown_with_its_stack(self, group):
        group, _ = group
        with pytest.raises(WorkerLostError, match=r"(?s)rank 0 .* is late.*in backtrack"):
            group.call(0, EchoWorker.backtrack).result()


@pytest.mark.slow
def test_a_start_may_compute_for_long_but_not_just_log(monkeypatch):
    class Compiling(Worker):
        def __init__(self):
            spin = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
            subprocess.run([sys.executable, "-c", spin], check=True)

    class Retrying(Worker):
        def __init__(self):
            while True:
                print("Trying again.", file=sys.stderr)
                time.sleep(0.1)

    with ResourcePool(1, timeout_s=3) as pool:
        EchoGroup(pool, EchoWorker).ready.result()
        monkeypatch.setattr(watchdog, "START_TIMEOUT_S", 12)
        WorkerGroup(pool, Compiling).ready.result()
        with pytest.raises(WorkerLostError, match=r"(?s)for 12 s.*retrying rank 0.*__init__"):
            WorkerGroup(pool, Retrying).ready.result()
        pool.kill("trainer")


def test_a_log_that_grows_too_large_keeps_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LARGEST_LOG_BYTES", 800)
    with (tmp_path / "log").open("a+b", buffering=0) as file:
        for number in range(1000):
            file.write(b"line %d\n" % number)
            logs.trim_log(file.fileno())
    first, *lines = (tmp_path / "log").read_text().splitlines()
    assert "dropped" in first and 5 < len(lines) < 100
    assert lines == [f"line {number}" for number in range(1000 - len(lines), 1000)]


def test_a_wait_that_is_marked_or_in_a_librarys_collective_is_no_work():
    heartbeat, frame = Heartbeat(), sys._getframe()
    assert heartbeat.phase(frame) is Phase.WORKING
    assert Heartbeat(sharded=True).phase(frame) is Phase.SHARDED
    with waiting_for_peer():
        assert heartbeat.phase(frame) is Phase.WAITING
    assert heartbeat.phase(frame) is Phase.WORKING
    in_torch = eval("sys._getframe()", {"__name__": "torch.distributed.c10d", "sys": sys})
    assert heartbeat.phase(in_torch) is Phase.WAITING


def test_an_actor_starts_without_pytorch_so_that_its_variables_can_still_be_set():
    code = "import sys, hybridrl.cluster.actor; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_in_debug_mode_a_worker_runs_in_the_callers_own_thread():
    class Peek(Worker):
        def caller(self):
            frame, names = sys._getframe(), []
            while frame := frame.f_back:
                names.append(frame.f_code.co_name)
            return names

    with ResourcePool(1, debug=True) as pool:
        (names,) = WorkerGroup(pool, Peek).broadcast(Peek.caller).result()
    assert "test_in_debug_mode_a_worker_runs_in_the_callers_own_thread" in names
