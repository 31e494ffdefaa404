import pytest

from support.clusters import two_nodes


@pytest.fixture(scope="module")
def _shared():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture
def nodes(_shared):
    """Two worker processes of one thread each, whatever the last test did to them."""
    _shared.mend()
    return _shared
