import functools
import gc
import os
import sys
from unittest import mock

import pytest

pytest.register_assert_rewrite("tests.gradients", "tests.reference", "tests.runs")
gc.set_threshold(50_000)  # At the default, collections take a fifth of the imports' time.
# Tests run side by side, and a worker's threads would spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# What `hybridrl doctor` has measured, here or in another test, must not change a test's plan.
os.environ.setdefault("HYBRIDRL_CALIBRATION", os.path.join(os.devnull, "calibration.json"))
EXPECTED_SKIPS = ["needs --slow", "needs vLLM's CUDA build", "is not run"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests on the CPU")
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")
    parser.addoption(
        "--may-lack", action="append", default=[], help="a need whose skips are expected here"
    )


def fail_if_unexpected(report, config):
    """Under --strict-skips, a missing package or program cannot leave the suite green."""
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(words in reason for words in EXPECTED_SKIPS + config.getoption("--may-lack")):
            report.outcome = "failed"
            report.longrepr = f"{reason}. Provide it, or name it with --may-lack."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else fail_if_unexpected(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_unexpected((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """Some tests log half a surrogate pair, and pytest-xdist cannot send one."""

    def escaped(value):
        if isinstance(value, dict):
            return {key: escaped(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(escaped, value))
        return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

    return escaped((yield))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu") and not item.config.getoption("--rehearse"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from `tiny.save_model`'s settings to a folder, made once."""

    @functools.cache
    def folder(family="llama", **settings):
        from tests import tiny

        return tiny.save_model(tmp_path_factory.mktemp(family), family, **settings)

    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A function from `seeing.save_model`'s settings to a folder, made once."""

    @functools.cache
    def folder(family="Qwen3-VL", **settings):
        from tests import seeing

        return seeing.save_model(tmp_path_factory.mktemp("vision"), family, **settings)

    return folder


@pytest.fixture(scope="session", autouse=True)
def images_are_cached_apart(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = folder = str(tmp_path_factory.mktemp("assets"))
    with mock.patch("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder):
        yield


@pytest.fixture(scope="session")
def trl():
    """TRL would import vLLM, which patches PyTorch and leaves a false Triton for later tests."""
    trl = pytest.importorskip("trl")
    with mock.patch("trl.import_utils.is_vllm_available", return_value=False):
        assert trl.GRPOTrainer
    return trl


@pytest.fixture(scope="module", autouse=True)
def vllm_stays_out():
    """What its import changes would make later tests depend on their order."""
    before = "vllm" in sys.modules
    yield
    assert before or "vllm" not in sys.modules, "Import vLLM in another process: see ranks.start."


@pytest.fixture
def world(monkeypatch):
    """A process group of one, in this process."""
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def token_by_token(monkeypatch):
    """Have engines take one step in each call, or a tiny model would never be interrupted."""
    from hybridrl.driver import build
    from hybridrl.rollout.router import RoutingLimits
    from tests.backends.engines.replica import TokenByToken

    monkeypatch.setattr(build, "RoutingLimits", lambda _, *rest: RoutingLimits(64, *rest))
    monkeypatch.setattr(build, "_INTERRUPTIBLE_CALL_S", 0.001)
    monkeypatch.setattr(build, "GeneratorWorker", TokenByToken)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and their rounding then does not depend on the cores."""
    import torch

    torch.set_num_threads(1)
