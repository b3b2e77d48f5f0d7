from tests.costs.conftest import seeded, timed_briefly  # noqa: F401
