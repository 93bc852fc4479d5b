import pytest

from tests.launching.namespaces import two_hosts


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield hosts
