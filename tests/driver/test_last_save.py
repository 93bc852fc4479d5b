"""Whatever ends a loop, the checkpoint holds the step that the trainers have reached."""

import io
import itertools
import pdb
import signal
import threading
import time

import pytest
import torch
from torch.distributed.checkpoint import format_utils

import hybridrl
from hybridrl.backends.transformers.engine import TransformersEngine
from hybridrl.core.errors import DeviceMemoryError, StopRequested
from hybridrl.driver import recovery
from hybridrl.driver.loop import loop
from hybridrl.outputs.checkpoints.store import CheckpointStore
from tests.runs import IN_PROCESS, Command, assert_identical, metrics, toy_recipe, train, wait_until

SHORT = {"train.steps": 4, "rollout.max_new_tokens": 4}


def saved_step(run):
    return max(CheckpointStore(run).steps(), default=0)


def updates_in(checkpoint, tmp_path):
    """By the optimizer's own count."""
    format_utils.dcp_to_torch_save(checkpoint, tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=False)["optimizer"]
    (count,) = {int(each["step"]) for each in state.values()}
    return count


class Idle(hybridrl.Role):
    """It has no state, and calls `in_learn` from the driver."""

    in_learn = staticmethod(lambda step: None)

    def __init__(self, pool, context, settings):
        super().__init__(pool, hybridrl.Worker)

    def learn(self, batch, step):
        self.in_learn(step)
        return hybridrl.Pending.of({})


def fail_in_step_2(step):
    if step == 2:
        raise BrokenPipeError


@pytest.mark.parametrize("where", ["the loop", "a role", "the record"])
def test_an_error_after_the_update_costs_no_step(where, tiny_model, tmp_path, monkeypatch):
    def breaking(run):
        if where == "the loop":
            record = run.record
            run.record = lambda step, *rest: (fail_in_step_2(step), record(step, *rest))
        elif where == "the record":
            run._display.step = lambda metrics, *_: fail_in_step_2(metrics["step"])
        else:
            run.roles["idle"].in_learn = fail_in_step_2
        loop(run)

    settings = {**SHORT, "roles.idle.group": Idle}
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, settings)
    with pytest.raises(BrokenPipeError):
        hybridrl.exit_status_of(lambda: hybridrl.train(recipe, breaking))
    assert updates_in(tmp_path / "run/checkpoints/000002/policy", tmp_path) == 2
    run, unbroken = hybridrl.train(recipe, breaking), train(tiny_model(), tmp_path / "u", settings)
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
    assert metrics(run)[-1]["grad_norm"] == metrics(unbroken)[-1]["grad_norm"]


@pytest.mark.parametrize(("failing_update", "saved"), [(3, 1), (4, 0)])
def test_an_error_in_a_step_saves_the_one_before_unless_the_weights_have_moved(
    failing_update, saved, tiny_model, tmp_path, caplog
):
    class Failing(hybridrl.PolicyWorker):
        def update(self, *args):
            if self.trainer.updates + 1 == failing_update:
                raise ZeroDivisionError
            return super().update(*args)

    settings = {"roles.policy.worker": Failing, "train.updates_per_step": 2}
    with pytest.raises(ZeroDivisionError):
        train(tiny_model(), tmp_path, SHORT, settings)
    assert saved_step(tmp_path / "run") == saved
    assert ("the policy did not finish it" in caplog.text) == (not saved)


def test_a_policy_is_not_saved_a_step_ahead_of_its_critic(tiny_model, tmp_path, caplog):
    class Failing(hybridrl.CriticWorker):
        def update(self, *args):
            return 1 / 0 if self.trainer.updates else super().update(*args)

    with pytest.raises(ZeroDivisionError):
        train(
            tiny_model(), tmp_path, SHORT, {"algorithm.name": "ppo", "roles.critic.worker": Failing}
        )
    assert saved_step(tmp_path / "run") == 0 and "the critic did not finish it" in caplog.text


def test_the_stop_for_gradients_that_are_not_finite_keeps_the_good_steps(tiny_model, tmp_path):
    class Spoiling(hybridrl.PolicyWorker):
        def update(self, batch, *args):
            spoilt = batch.with_tokens(advantages=batch["advantages"] * torch.nan)
            return super().update(spoilt if self.trainer.updates >= 2 else batch, *args)

    with pytest.raises(hybridrl.RunError, match="not finite in 5 steps"):
        train(tiny_model(), tmp_path, SHORT, {"roles.policy.worker": Spoiling, "train.steps": 9})
    assert updates_in(tmp_path / "run/checkpoints/000007/policy", tmp_path) == 2


def test_a_stop_cuts_the_references_pass_short(tiny_model, tmp_path):
    microbatches = []

    class Signalling(hybridrl.ReferenceWorker):
        def logprobs(self, batch):
            if microbatches:
                hook = self.trainer.model.root.register_forward_hook
                hook(lambda *_: (microbatches.append(2), self.heartbeat.stop.set())[1])
            microbatches.append(1)
            return super().logprobs(batch)

    settings = {"algorithm.kl_coef": 0.1, "train.tokens_per_microbatch": 24}
    with pytest.raises(StopRequested, match="Step 1 is saved"):
        train(tiny_model(), tmp_path, SHORT, settings, {"roles.reference.worker": Signalling})
    assert microbatches == [1, 1, 2]


def test_a_stop_interrupts_a_role_in_the_drivers_own_process(tiny_model, tmp_path):
    class Asking(hybridrl.Worker):
        calls = 0

        def ask(self, batch):
            self.calls += 1
            if self.calls == 3:
                signal.raise_signal(signal.SIGHUP)
                pytest.fail("The pass went on.")
            return batch

    class AskingGroup(hybridrl.Role):
        def __init__(self, pool, context, settings):
            super().__init__(pool, Asking)

        def annotate(self, batch):
            return self.scatter(Asking.ask, batch.only())

    with pytest.raises(StopRequested, match="Step 2 is saved") as stop:
        train(tiny_model(), tmp_path, SHORT, {"roles.asking.group": AskingGroup})
    assert stop.value.exit_status == 129


@pytest.mark.parametrize("where", ["the loop", "the advantage"])
def test_code_that_hangs_in_the_driver_is_named_and_a_stop_still_saves(
    where, tiny_model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(recovery, "_LOOK_EVERY_S", 0.02)
    monkeypatch.setattr(recovery, "_PATIENCE_AT_A_STOP_S", 0.1)

    def ask_a_dead_server():
        wait_until(lambda: "No progress" in caplog.text, timeout_s=20)
        signal.raise_signal(signal.SIGINT)
        time.sleep(20)
        pytest.fail("The code went on.")

    def hanging(run):
        run.watchdog.timeout_s = 0.3  # `cluster.debug` sets none.
        for step in run.remaining_steps():
            run.rollouts.publish()
            batch = run.rollouts.next_batch()
            if step == 3 and where == "the loop":
                ask_a_dead_server()
            elif step == 3:
                run.algorithm._advantage = lambda _: ask_a_dead_server()
            batch = run.algorithm.with_advantages(batch)
            run.record(step, batch, run.update(batch, step))

    with pytest.raises(StopRequested, match="Step 2 is saved") as stop:
        hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, SHORT), hanging)
    assert stop.value.exit_status == 130
    (warning,) = [each for each in caplog.messages if "No progress" in each]
    assert "in ask_a_dead_server" in warning


def test_a_weight_update_that_fails_costs_no_step(tiny_model, tmp_path, monkeypatch):
    update, calls = TransformersEngine.update_weights, itertools.count(1)

    def failing(engine, endpoints):
        update(engine, endpoints)
        if next(calls) == 3:
            raise DeviceMemoryError("The generator ran out of device memory.")

    monkeypatch.setattr(TransformersEngine, "update_weights", failing)
    with pytest.raises(hybridrl.RunError, match="Giving up"):
        train(tiny_model(), tmp_path, SHORT)
    assert updates_in(tmp_path / "run/checkpoints/000002/policy", tmp_path) == 2


def test_a_step_that_samples_again_after_an_update_is_finished_at_a_stop(tiny_model, tmp_path):
    def twice(run):
        for step in run.remaining_steps():
            for _ in range(2):
                batch = run.rollouts.sample(run.rollouts.next_prompts())
                stats = run.update(run.algorithm.with_advantages(batch), step)
                signal.raise_signal(signal.SIGTERM)
            run.record(step, batch, stats)

    with pytest.raises(StopRequested, match="Step 1 is saved"):
        hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, SHORT), twice)
    assert updates_in(tmp_path / "run/checkpoints/000001/policy", tmp_path) == 2


def test_a_signal_ends_the_export(tiny_model, tmp_path, monkeypatch):
    def export(*_, **__):
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(5)
        pytest.fail("The export went on.")

    monkeypatch.setattr("hybridrl.driver.export.export", export)
    assert hybridrl.exit_status_of(lambda: train(tiny_model(), tmp_path, SHORT)) == 143
    assert saved_step(tmp_path / "run") == 4


def test_ctrl_c_at_a_debuggers_prompt_is_the_debuggers(tiny_model, tmp_path):

    def typed():
        signal.raise_signal(signal.SIGINT)
        yield

    def debugged(run):
        keys, shown = typed(), io.StringIO()
        keyboard = type("Keyboard", (), {"readline": lambda _: next(keys, "continue\n")})()
        pdb.Pdb(stdin=keyboard, stdout=shown, nosigint=True).set_trace()
        assert "--KeyboardInterrupt--" in shown.getvalue()
        loop(run)

    run = hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, SHORT), debugged)
    assert saved_step(run) == 4


@pytest.mark.slow
def test_the_loss_of_any_worker_but_a_trainer_costs_no_step(tiny_model, tmp_path):
    settings = {"train.steps": 30, "algorithm.kl_coef": 0.1}
    apart = {"cluster.devices": 2, "reference.devices": 1, "cluster.max_restarts": 2}
    recipe = toy_recipe(tiny_model(), tmp_path, settings, apart)
    with Command(recipe) as command:
        for name in ("rewards-0", "generator-0", "trainer-1"):
            command.wait_for_step(command.steps_logged() + 3)
            command.worker(name).kill()
            command.wait_for(
                f"{name.replace('trainer-1', 'reference-0').replace('-', ' rank ')} on"
            )
        output = command.finish(1)
    steps = [line.split()[1] for line in output.splitlines() if line.startswith("step ")]
    assert len(set(steps)) == len(steps) and "Giving up after 2 restarts" in output
    assert saved_step(command.run) == command.steps_logged() >= 9
    unbroken = train(tiny_model(), tmp_path / "unbroken", settings)
    assert_identical(train(tiny_model(), tmp_path, settings), unbroken)


@pytest.mark.slow
def test_an_error_on_one_rank_saves_though_its_peer_is_stuck_in_a_collective(tiny_model, tmp_path):
    class Failing(hybridrl.PolicyWorker):
        def update(self, *args):
            return 1 / 0 if self.rank and self.trainer.updates == 2 else super().update(*args)

    with pytest.raises(hybridrl.RunError, match="ZeroDivisionError"):
        train(tiny_model(), tmp_path, SHORT, {"cluster.devices": 2, "roles.policy.worker": Failing})
    assert updates_in(tmp_path / "run/checkpoints/000002/policy", tmp_path) == 2
    assert len(metrics(train(tiny_model(), tmp_path, SHORT, {"roles.policy.worker": Failing}))) == 4
