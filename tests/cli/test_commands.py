"""The commands as a user meets them: results, and refusals with status 2."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import hybridrl
from hybridrl.backends.selection import TRAINERS
from hybridrl.cli import main
from hybridrl.core.config.loading import to_yaml
from hybridrl.driver import recovery
from hybridrl.driver.doctor import machine
from tests import tiny
from tests.runs import IN_PROCESS, toy_recipe, train


@pytest.fixture
def recipe(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(to_yaml(toy_recipe(tiny_model(), tmp_path, IN_PROCESS)))
    (tmp_path / "bare.jsonl").write_text('{"prompt": "a"}\n{"answer": "1"}\n')
    (shutil.copytree(tiny_model(), tmp_path / "base") / "chat_template.jinja").unlink()
    (shutil.copytree(tiny_model(), tmp_path / "hollow") / "model.safetensors").unlink()
    return "recipe.yaml"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trian.lr=1", "Did you mean train.lr?"),
        (
            "rollout.group_sise=2",
            "rollout.group_sise: unknown key. Did you mean rollout.group_size?",
        ),
        ("train.lr=fast", "train.lr: should be a valid number"),
        ("train.lr=.nan", "train.lr: should be a finite number"),
        ("train.steps=0", "train.steps: should be greater than 0"),
        ("train.steps=true", "train.steps: "),
        ("train.tokens_per_microbatch=-1", "train.tokens_per_microbatch: "),
        ("train.steps", "is not a setting"),
        ("rollout.group_size=1", "nothing to compare"),
        ("train.updates_per_step=17", "more than the 16 trajectories"),
        ("rollout.vllm_args.load_format=auto", "rollout.vllm_args.load_format"),
        ("rollout.stop_tokens=zebra", "'zebra' is not one token"),
        ("rollout.max_new_tokens=5000", "2,?048"),
        ("rollout.replay=nowhere", "does not exist"),
        ("algorithm.kl_coef=1 algorithm.kl_estimator=k1", "gradient of zero"),
        ("algorithm.loss=nope.py:f", "nope.py does not exist"),
        ("critic.lr=1", "no effect without a critic"),
        ("reward_model.path=base", "no trained score head"),
        ("roles.policy.worker=json:JSONDecoder", "subclass of hybridrl.PolicyWorker"),
        ("checkpoint.best=eval/x/accuracy", "no evaluation gives"),
        ("cluster.device_memory=999GiB", "GPUs that are not here"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("data.train=bare.jsonl", "bare.jsonl, row 2"),
        ("reward=gsm9k", "gsm8k"),
        ("model.path=./absent", "is not a folder"),
        ("model.path=base", "no chat template"),
        ("model.path=hollow", "no complete safetensors weights"),
        ("run.dir=recipe.yaml/run", "cannot write"),
    ],
)
def test_bad_input_ends_before_any_worker_starts(recipe, settings, message, capsys, monkeypatch):
    monkeypatch.setattr(recovery, "pool_for", None)
    assert main(["train", recipe, *settings.split()]) == 2
    printed = capsys.readouterr()
    assert re.search(message.replace("?", r"\?") if message.endswith("?") else message, printed.err)
    assert printed.out == "" and "Traceback" not in printed.err


@pytest.mark.parametrize("command", ["plan", "train"])
@pytest.mark.parametrize(
    "key",
    ["reward", "algorithm.loss", "algorithm.advantage", "roles.policy.worker", "environment.name"],
)
def test_a_bad_name_is_refused_before_the_weights_are_needed(command, key, recipe, capsys):
    assert main([command, recipe, "model.path=hollow", f"{key}=absent.py:name"]) == 2
    assert f"{key}: the file absent.py does not exist" in capsys.readouterr().err


def test_a_critic_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other = tiny_model(words=(*tiny.WORDS[:4], *reversed(tiny.WORDS[4:])))
    with pytest.raises(hybridrl.InputError, match="28 of the policy's 32 tokens have another id"):
        train(tiny_model(), tmp_path, {"algorithm.name": "ppo", "critic.path": other})


def test_a_separate_tokenizer_serves_a_model_that_has_no_template(recipe, tiny_model, tmp_path):
    settings = ["model.path=base", f"model.tokenizer={tiny_model()}", "data.max_prompt_tokens=7"]
    assert main(["train", recipe, *settings, "train.steps=1"]) == 0
    assert (tmp_path / "run/model/chat_template.jinja").exists()


def test_remote_code_runs_only_when_it_is_asked_for(recipe, tmp_path, capsys):
    config = json.loads((tmp_path / "base/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    (tmp_path / "base/own.py").write_text("open('ran', 'w')")
    assert main(["plan", "model.path=base"]) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_plan_needs_no_weights(recipe, capsys):
    assert main(["plan", recipe, "model.path=hollow", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and plan["peak_bytes_per_device"] > 0


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "train.lrr=1"], ["train", "model.path=m", "data.train=no.csv"]]
)
def test_help_and_recipe_errors_import_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "hybridrl", *words]
    imported = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    names = {line.split("|")[-1].strip() for line in imported}
    assert "hybridrl.cli" in names and not names & {"torch", "ray", "transformers"}


def test_every_public_name_exists():
    assert {"Recipe", "train"} <= set(hybridrl.__all__)
    assert [name for name in hybridrl.__all__ if getattr(hybridrl, name).__name__ != name] == []


def test_the_doctor_passes_a_sound_machine():
    done = subprocess.run(
        [sys.executable, "-m", "hybridrl", "doctor"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * 6
    assert "logprob_gap" in done.stdout
    has_megatron = not TRAINERS["megatron"].why_unavailable()
    assert ("train.backend=megatron works too" in done.stdout) == has_megatron


def test_the_doctor_gives_each_failure_its_mend(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nowhere0")
    monkeypatch.setattr(machine, "_SHARED_MEMORY_BYTES", 2**60)
    monkeypatch.setattr(machine, "_version_of", {"hybridrl": "1", "torch": "2.1.0"}.get)
    for check, mend in (
        (machine.network, "Use one of"),
        (machine.shared_memory, "--shm-size"),
        (machine.versions, r"needs torch<2.1\d,>=2.11, and 2.1.0 is installed. .*hybridrl\[vllm\]"),
    ):
        with pytest.raises(hybridrl.RunError, match=mend):
            check()
