import pytest

pytest.importorskip("nvidia.dali", reason="needs the dali extra")
