"""Planning again after an engine has failed to build or load the model."""

from dataclasses import replace

import pytest

from hybridrl.core.errors import RunError, UnsuitedEngineError
from hybridrl.driver.preflight import in_layout, prepare, with_next_engine
from tests import runs, tiny
from tests.driver.planning.shapes import H100_NODE

ERROR = UnsuitedEngineError("vLLM has no place for a tensor.")


@pytest.fixture
def divided(tmp_path, vllm_package):
    """Prepares a run on two GPUs, whose engine spans both."""

    def prepared(settings):
        recipe = runs.toy_recipe(tiny.save_model(tmp_path / "model"), tmp_path, settings)
        found = prepare(recipe, replace(H100_NODE, count=2, node_devices=2), False, False)
        found = in_layout(found, found.plan.layout_by_key | {"rollout.tensor_parallel": 2})
        assert engine_of(found) == ("vllm", 2)
        return found

    return prepared


def engine_of(prepared):
    return prepared.plan.choices.engine, prepared.plan.choices.engine_tensor_parallel


def test_an_engine_that_auto_divided_is_tried_whole_before_another(divided, caplog):
    whole = with_next_engine(divided({"rollout.engine": "auto"}), ERROR)
    assert engine_of(whole) == ("vllm", 1) and "rollout.tensor_parallel=1" in caplog.text
    assert engine_of(with_next_engine(whole, ERROR))[0] != "vllm"


def test_an_engine_that_the_user_divided_stays_so(divided):
    with pytest.raises(RunError, match="no place for a tensor"):
        with_next_engine(divided({"rollout.engine": "vllm", "rollout.tensor_parallel": 2}), ERROR)
