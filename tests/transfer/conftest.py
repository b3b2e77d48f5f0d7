from tests.costs.conftest import timed_briefly  # noqa: F401
from tests.models.conftest import seeded  # noqa: F401
from tests.training.conftest import jobs, shapes  # noqa: F401
