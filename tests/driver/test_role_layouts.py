"""Whole runs in which a role has a layout of its own, on devices of its own."""

from pathlib import Path

import pytest

from tests import reference
from tests.gradients import SGD, check_steps
from tests.runs import REWARDS, metrics, train, weights

pytestmark = pytest.mark.slow

TELLING = """
from pathlib import Path
from hybridrl.workers.scoring_models import ReferenceWorker

class Telling(ReferenceWorker):
    def __init__(self, *args):
        super().__init__(*args)
        Path(__file__).with_suffix(".txt").write_text(repr(self.parallel_dims))
"""


def test_a_reference_in_tensor_parallel_resumes_as_a_pipeline(tiny_model, tmp_path):
    (worker := Path(tmp_path, "telling.py")).write_text(TELLING)
    common = {"algorithm.kl_coef": 0.5, "reward": f"{REWARDS}:varied_unless_a"}
    common |= {"cluster.devices": 3, "roles.reference.worker": f"{worker}:Telling"}
    for steps, kind in ((2, "tensor"), (3, "pipeline")):
        own = {"reference": {"devices": 2, f"{kind}_parallel": 2}, "train.steps": steps}
        run = train(tiny_model(), tmp_path, SGD, common, own)
        assert f"{kind}=2" in worker.with_suffix(".txt").read_text()
    check_steps(tiny_model(), run, steps=3, kl_coef=0.5)


def test_a_critic_learns_the_same_in_its_own_layouts_across_a_resume(tiny_model, tmp_path):
    ppo = {"algorithm.name": "ppo", "critic.lr": 0.05, "train.steps": 3}
    alone = train(tiny_model(), tmp_path / "alone", SGD, ppo)
    for steps, key in ((1, "pipeline_parallel"), (3, "tensor_parallel")):
        own = {"cluster.devices": 3, "critic": {"devices": 2, key: 2}, "train.steps": steps}
        run = train(tiny_model(), tmp_path / "apart", SGD, ppo, own)
    for name in ("grad_norm", "critic/grad_norm"):
        expected = [line[name] for line in metrics(alone)]
        assert [line[name] for line in metrics(run)] == pytest.approx(expected, rel=1e-3)
    start = weights(tiny_model())
    reference.assert_same_change(start, weights(alone / "model"), weights(run / "model"))


@pytest.mark.parametrize(("role", "kind"), [("teacher", "sequence"), ("reward_model", "tensor")])
def test_a_scoring_model_gives_the_same_update_in_its_own_layout(role, kind, tiny_model, tmp_path):
    scoring = {"algorithm.name": "distill", "teacher.path": tiny_model("qwen3")}
    if role == "reward_model":
        judge = tiny_model("qwen3", head="SequenceClassification", num_labels=1)
        scoring = {"reward_model.path": judge}
    alone = train(tiny_model(), tmp_path / "alone", SGD, scoring)
    own = {"cluster.devices": 3, role: {"devices": 2, f"{kind}_parallel": 2}}
    run = train(tiny_model(), tmp_path / "apart", SGD, scoring, own)
    start = weights(tiny_model())
    reference.assert_same_change(start, weights(alone / "model"), weights(run / "model"))
