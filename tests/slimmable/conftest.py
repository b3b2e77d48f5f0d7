from tests.training.conftest import jobs, shapes

__all__ = ["jobs", "shapes"]
