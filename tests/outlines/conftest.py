from tests.training.conftest import jobs, shapes  # noqa: F401
