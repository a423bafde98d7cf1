import pytest

from flash_data.codecs.tar import samples
from flash_data.io import transfer
from flash_data.sources.shards import counts, webdataset
from tests.support.servers import s3_server


@pytest.fixture(params=["native", "python"])
def parser(request, monkeypatch):
    """Runs a test with the C extension and without."""
    if request.param == "python":
        monkeypatch.setattr(samples, "native_scan", None)
    elif samples.native_scan is None:
        pytest.skip("the C extension is not built")


@pytest.fixture
def large(monkeypatch):
    """No data counts as so small that it is surveyed first."""
    monkeypatch.setattr(counts, "QUICK_LOOK_BYTES", 0)
    monkeypatch.setattr(webdataset, "SMALL_REMOTE_BYTES", 0)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(transfer, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(transfer, "LONGEST_WAIT", 0.004)


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server
