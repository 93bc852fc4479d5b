"""With the real clients, offline or against a stand-in."""

import contextlib
import json
import os
import struct
import subprocess
import sys
import threading
import time
from importlib.util import find_spec

import pytest

import hybridrl
from hybridrl.core.errors import StopRequested
from hybridrl.driver import recovery
from hybridrl.outputs.monitoring import trackers
from tests.outputs.monitoring import wandb_server
from tests.runs import EXAM, ROOT, metrics, train, wait_until

SHORT = {"rollout.max_new_tokens": 2}


def test_tensorboard_has_each_step_once_after_a_resume_from_further_back(tiny_model, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"tracking.trackers": "tensorboard", "data.eval": EXAM}
    run = train(tiny_model(), tmp_path, SHORT, settings, {"checkpoint.every": 1})
    first_id = (run / "tracker_id").read_text()
    (run / "checkpoints/000002/checkpoint.json").write_text("damaged")
    train(tiny_model(), tmp_path, SHORT, settings, {"train.steps": 3})
    read = events.EventAccumulator(str(run / "tensorboard")).Reload()
    expected = [(row["step"], pytest.approx(row["reward/mean"])) for row in metrics(run)]
    assert [(each.step, each.value) for each in read.Scalars("reward/mean")] == expected
    assert [each.step for each in read.Scalars("eval/toy/score")] == [0, 3]
    assert (run / "tracker_id").read_text() == first_id


def test_trackers_that_fail_or_hang_never_stop_training(tiny_model, tmp_path, monkeypatch, caplog):
    released = threading.Event()
    clients = {
        "wandb": lambda run: sys.exit("no key"),
        "swanlab": lambda run: contextlib.nullcontext(lambda values, step: 1 / 0),
        "tensorboard": lambda run: contextlib.nullcontext(lambda values, step: released.wait()),
    }
    monkeypatch.setattr(trackers, "_CLIENTS", clients)
    monkeypatch.setattr(trackers, "_CLOSE_TIMEOUT_S", 0.1)
    monkeypatch.setattr(trackers, "find_spec", bool)
    run = train(tiny_model(), tmp_path, SHORT, {"tracking.trackers": list(clients)})
    released.set()
    assert len(metrics(run)) == 2 and (run / "model").exists()
    for said in (
        "wandb failed (no key)",
        "swanlab failed (division",
        "tensorboard does not answer",
    ):
        assert caplog.text.count(said) == 1


def test_workers_that_start_again_at_step_0_track_its_evaluation_again(
    tiny_model, tmp_path, monkeypatch
):
    tracked, attempt = [], recovery._attempt

    @contextlib.contextmanager
    def client(run):
        steps = []
        yield lambda values, step: steps.append((step, "eval/toy/score" in values))
        tracked.append((steps, run.failed.is_set()))

    def stopped(run):
        next(run.remaining_steps())
        raise StopRequested

    def twice(prepared, choices, first, saved, *rest):
        """As the supervisor does, which restarts no workers in its own process."""
        with pytest.raises(StopRequested):
            attempt(prepared, choices, first, saved, stopped, *rest[1:])
        return attempt(prepared, choices, first, saved, *rest)

    monkeypatch.setattr(trackers, "_CLIENTS", {"wandb": client})
    monkeypatch.setattr(trackers, "find_spec", bool)
    monkeypatch.setattr(recovery, "_attempt", twice)
    settings = {"tracking.trackers": "wandb", "data.eval": EXAM}
    train(tiny_model(), tmp_path, SHORT, settings)
    assert tracked == [([(0, True)], True), ([(0, True), (1, False), (2, True)], False)]


def test_a_tracker_that_is_not_installed_is_refused_at_once(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(hybridrl.InputError, match="pip install swanlab"):
        train(tiny_model(), tmp_path, {"tracking.trackers": "swanlab"})


TWO_SITTINGS = """
import pathlib, sys
from hybridrl import Recipe
from hybridrl.outputs.monitoring.trackers import Trackers
name, folder = sys.argv[1], pathlib.Path(sys.argv[2])
tracking = {"trackers": name, "project": "sums", "name": "first try", "group": "rates"}
recipe = Recipe.load({"tracking": tracking})
for finished in (0, 2):
    trackers = Trackers(recipe, folder, finished)
    for step in (finished + 1, finished + 2):
        trackers.log({"step": step, "reward/mean": step / 8, "logprob_gap": None})
    trackers.close(failed=not finished)
"""


SECRET = "sk-made-up-0123456789"


def track(name, tmp_path, variables, script=TWO_SITTINGS):
    """Run a script with a secret in its arguments, variables, code, output and git repository."""
    home, run, project = tmp_path / "home", tmp_path / "run", tmp_path / "project"
    home.mkdir(), run.mkdir(), project.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT / "tests/audit"), str(ROOT), os.environ.get("PYTHONPATH", "")]
        ),
        "AUDIT_LOG": str(tmp_path / "audit"),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SAVE_CODE": "true",
        "JUDGE_KEY": SECRET,
        **variables,
    }
    (project / "main.py").touch()
    git = "git init -b main && git add . && git -c user.name=a -c user.email=a@b commit -m a"
    git += f" && git remote add origin https://{SECRET}@127.0.0.1/a.git"
    subprocess.run(git, shell=True, cwd=project, env=environment, check=True, capture_output=True)
    said = f"    time.sleep(1), print({SECRET!r}, file=sys.stderr)\n    trackers.close"
    (project / "main.py").write_text("import time" + script.replace("    trackers.close", said))
    command = [sys.executable, "main.py", name, run, f"reward.args.api_key={SECRET}"]
    done = subprocess.run(
        command, env=environment, cwd=project, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout) == (0, ""), done
    assert [path for path in home.rglob("*") if path.is_file()] == []
    assert "refused" not in (tmp_path / "audit").read_text()
    files = [path for path in run.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    return run, done.stderr


def offline_records(name, suffix, record, tmp_path, variables=(), script=TWO_SITTINGS):
    """Both clients write LevelDB's log format: after a header, pieces in blocks of 32 KiB."""
    variables = {f"{name.upper()}_MODE": "offline", **dict(variables)}
    run, said = track(name, tmp_path, variables, script)
    assert "The tracker" not in said, said
    records, pieces = [], b""
    for file in sorted((run / name).glob(f"*run-*/*{suffix}")):
        data, at = file.read_bytes(), 7
        while (at := at + (room if (room := -at % 2**15) < 7 else 0)) < len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # A whole record, or its last piece.
                records.append(record.FromString(pieces))
                pieces = b""
    return records, (run / "tracker_id").read_text()


needs_wandb = pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
needs_swanlab = pytest.mark.skipif(not find_spec("swanlab"), reason="needs swanlab")
UNNAMED = TWO_SITTINGS.replace(', "project": "sums", "name": "first try", "group": "rates"', "")


@needs_wandb
def test_wandb_offline(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    records, identity = offline_records("wandb", ".wandb", Record, tmp_path)
    starts = [each.run for each in records if each.HasField("run")]
    assert {(r.run_id, r.project, r.display_name, r.run_group) for r in starts} == {
        (identity, "sums", "first try", "rates")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["step"], row["reward/mean"]) for row in rows] == [(s, s / 8) for s in (1, 2, 3, 4)]
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [1, 0]


@needs_swanlab
def test_swanlab_offline(tmp_path):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    records, identity = offline_records("swanlab", ".swanlab", Record, tmp_path)
    starts = [(r.start.id, r.start.project, r.start.name) for r in records if r.HasField("start")]
    assert starts == [(identity, "sums", "first try")] * 2
    assert {each.start.group for each in records if each.HasField("start")} == {"rates"}
    ends = [str(each.finish) for each in records if each.HasField("finish")]
    assert len(ends) == 2 and "CRASHED" in ends[0] and "FINISHED" in ends[1]
    scalars = [each.scalar for each in records if each.scalar.key == "reward/mean"]
    assert [(each.step, each.value.number) for each in scalars] == [
        (s, s / 8) for s in (1, 2, 3, 4)
    ]


@needs_swanlab
def test_swanlab_takes_its_own_variables_where_the_recipe_names_nothing(tmp_path):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    variables = {"SWANLAB_PROJ_NAME": "theirs"}
    records, _ = offline_records("swanlab", ".swanlab", Record, tmp_path, variables, UNNAMED)
    starts = {(r.start.project, r.start.name) for r in records if r.HasField("start")}
    assert starts == {("theirs", "run")}


@needs_wandb
@pytest.mark.parametrize(
    ("script", "variables", "project"),
    [
        (TWO_SITTINGS, {"WANDB_PROJECT": "theirs"}, "sums"),
        (UNNAMED, {"WANDB_PROJECT": "theirs"}, "theirs"),
        (UNNAMED, {}, "hybridrl"),
    ],
    ids=["recipe", "variable", "default"],
)
def test_wandb_gets_every_step_and_no_secret(script, variables, project, tmp_path):
    with wandb_server.serving() as server:
        run, _ = track("wandb", tmp_path, server.variables | variables, script)
    identity = (run / "tracker_id").read_text()
    assert (server.projects, server.steps) == ({identity: project}, {identity: [1, 2, 3, 4]})
    assert [each[:80] for each in server.received if SECRET.encode() in each] == []


@needs_wandb
def test_wandb_tracks_beside_a_run_that_the_script_has_started(tmp_path):
    own = f"\nimport wandb\nwandb.init(id='own', dir={str(tmp_path)!r})"
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "DATA")}
    script = f"{own}{TWO_SITTINGS}wandb.log({{'step': 9}})\nwandb.finish()"
    with wandb_server.serving() as server:
        run, _ = track("wandb", tmp_path, server.variables | folders, script)
    assert server.steps == {"own": [9], (run / "tracker_id").read_text(): [1, 2, 3, 4]}


@needs_wandb
@pytest.mark.slow
def test_wandb_outlasts_an_outage_at_the_start(tmp_path):
    def recover():
        wait_until(lambda: server.received)
        time.sleep(20)
        server.status = 200

    with wandb_server.serving() as server:
        server.status = 503
        threading.Thread(target=recover, daemon=True).start()
        track("wandb", tmp_path, server.variables | {"WANDB_INIT_TIMEOUT": "5"})
    assert list(server.steps.values()) == [[1, 2, 3, 4]]


@needs_wandb
@pytest.mark.slow
@pytest.mark.parametrize(("status", "warning"), [(401, "failed"), (503, "does not answer")])
def test_a_wandb_server_that_never_takes_the_run_lets_the_process_end(status, warning, tmp_path):
    script = "\nimport hybridrl.outputs.monitoring.trackers as t\nt._CLOSE_TIMEOUT_S = 15"
    script += TWO_SITTINGS.replace("(0, 2)", "(0,)")
    with wandb_server.serving() as server:
        server.status = status
        _, said = track("wandb", tmp_path, server.variables | {"WANDB_HTTP_TIMEOUT": "2"}, script)
    assert f"The tracker wandb {warning}" in said and wandb_server.KEY not in said
    assert ("server is away" in said) == (status == 503)


def test_a_full_disk_costs_only_the_tracked_runs_id(tmp_path, monkeypatch, caplog):
    sent = []
    client = contextlib.nullcontext(lambda values, step: sent.append(step))
    monkeypatch.setattr(trackers, "_CLIENTS", {"wandb": lambda run: client})
    (tmp_path / "tracker_id").symlink_to("/dev/full")
    tracking = trackers.Trackers(hybridrl.Recipe.load({"tracking.trackers": "wandb"}), tmp_path, 0)
    tracking.log({"step": 1})
    tracking.close(failed=False)
    assert sent == [1] and "No space left" in caplog.text
