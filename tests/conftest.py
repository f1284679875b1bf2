import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
gc.set_threshold(50_000)  # With the default, a third of the time that large imports take goes to collections.


def pytest_collection_modifyitems(items):
    gc.freeze()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"in CI only GPU tests may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_state_folder(tmp_path_factory):
    """Servers that the tests start must not write to the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Other people's sample requests and KServe's CRDs, which this repository does not hold."""
    folder = os.environ.get("V2SERVE_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs V2SERVE_SHARED, the folder of sample requests and KServe's CRDs")
    return Path(folder).resolve()


@pytest.fixture
def store(tmp_path):
    from support.packing import pack

    return pack(tmp_path / "store", "lab", "lab.py").parent


@pytest.fixture(scope="session")
def java():
    if not shutil.which("java"):
        pytest.skip("needs Java")


@pytest.fixture(scope="module", params=["embedded", "torchserve"])
def engine(request):
    if request.param == "torchserve":
        request.getfixturevalue("java")
    return request.param


@pytest.fixture
def stand_in():
    from support.stand_in import StandIn  # only after the line that has its assertions rewritten

    with StandIn() as cuda:
        yield cuda


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """GPU 0, real or played."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return 0
