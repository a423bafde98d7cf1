from tests.shards.conftest import s3, short_waits  # noqa: F401
