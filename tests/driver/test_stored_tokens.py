"""Tokens on their way through Ray's object store, in real runs."""

import gc
import os
import pickle
import signal

import torch

import hybridrl
from hybridrl.cluster import object_store
from hybridrl.workers import custody
from tests.runs import EXAM, rollouts, toy_recipe, train, weights

SETTINGS = {
    "train": {"steps": 3, "updates_per_step": 2, "optimizer": "sgd", "lr": 0.05},
    "algorithm.kl_coef": 0.1,
    "data.eval": [EXAM],
    "eval.every": 1,
}


def objects_of_this_process():
    from ray._private.worker import global_worker

    gc.collect()
    return len(global_worker.core_worker.get_all_reference_counts())


def test_the_driver_reads_no_token_and_a_step_outlives_the_workers_that_sampled_it(
    tiny_model, tmp_path, monkeypatch, caplog
):
    expected = train(tiny_model(), tmp_path / "plain", SETTINGS)
    monkeypatch.setattr(custody, "_TOKENS_PER_PIECE", 30)
    fetched, kept, fetch = [], {}, object_store.Handle.fetch
    monkeypatch.setattr(
        object_store.Handle, "fetch", lambda *given: fetched.append(1) or fetch(*given)
    )

    def loop(run):
        pool = run.policy.resource_pool
        for step in run.remaining_steps():
            before = len(fetched)
            batch = kept[step] = run.annotate(run.rollouts.next_batch())
            if step == 3:
                for name, pid in pool.run_in_every_process(os.getpid):
                    if not name.startswith("trainer"):
                        os.kill(pid, signal.SIGKILL)
            batch = run.algorithm.with_advantages(batch)
            run.record(step, batch, run.update(batch, step))
            assert len(fetched) - before == (step == 1)  # The terminal shows one response.
            held = pool.run_in_every_process(objects_of_this_process)
            assert dict(held)["generator 0"] <= 3 >= dict(held)["rewards 0"]

    recipe = toy_recipe(tiny_model(), tmp_path / "ray", SETTINGS, {"cluster.devices": 2})
    run = hybridrl.train(recipe, loop)
    assert "Starting the workers again after step 3" in caplog.text
    torch.testing.assert_close(weights(run / "model"), weights(expected / "model"))
    for step, batch in pickle.loads(pickle.dumps(kept)).items():  # Ray has ended.
        logged = rollouts(run, step)
        for key in ("episode", "tokens", "loss_mask", "response", "reward", "advantage"):
            assert [x[key] for x in logged] == [x[key] for x in rollouts(expected, step)]
        assert [x.tolist() for x in batch.split("tokens")] == [x["tokens"] for x in logged]
        assert batch["response"] == [x["response"] for x in logged]
