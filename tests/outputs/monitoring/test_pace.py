"""The diagnosis of a run that is far slower than its plan."""

import pytest

from hybridrl.outputs.monitoring.diagnoses import diagnose
from hybridrl.outputs.monitoring.history import History

PLANNED = {"reshard": 1, "generate": 20, "train": 10}


def finding(took, engine_s=20, basis="calibrated", recipe=None, first_step=1, **metrics):
    predictions = {
        "basis": basis,
        "caveat": "",
        "counts_all": True,
        "tokens": {"metric": "tokens/sampled", "predicted": 1000},
        "seconds": [{"phase": name, "busy": seconds} for name, seconds in PLANNED.items()],
    }
    plan = {"predictions": predictions, "choices": {"device_type": "cpu"}, "first_step": first_step}
    history, times = (
        History({"rollout": {"prompts_per_step": 4}, **(recipe or {})}, plan),
        PLANNED | took,
    )
    row = {f"time/{name}": seconds for name, seconds in times.items()}
    row |= {"time/step": sum(times.values()), "idle/generator": 1 - engine_s / sum(times.values())}
    for step in range(1, 6):
        history.add({"step": step, "tokens/sampled": 1000, **row, **metrics})
    return diagnose(history).get("Far slower than planned")


def test_it_names_the_phase_that_lost_most():
    assert "'train' took 90 s of a step's 116, and the plan expects 10 s" in finding(
        {"train": 90, "reshard": 6}
    )
    assert "'generate' took 200 s" in finding({"generate": 200}, engine_s=200)


@pytest.mark.parametrize(
    ("took", "options"),
    [
        ({"train": 25}, {}),
        ({"generate": 500}, {}),  # The engines idle while a slow reward works.
        ({"generate": 500}, {"engine_s": 500, "recipe": {"environment": {"name": "maze"}}}),
        ({"generate": 160}, {"engine_s": 160, "sampling/groups_drawn": 32}),
        ({"train": 90}, {"basis": "guess"}),
        ({"train": 90}, {"tokens/sampled": 3000}),
        ({"train": 90}, {"recipe": {"roles": {"judge": {}}}}),
        ({"train": 90}, {"first_step": 4}),
    ],
)
def test_it_raises_no_false_alarm(took, options):
    assert finding(took, **options) is None
