from tests.costs.conftest import timed_briefly  # noqa: F401
from tests.models.conftest import real_hub, seeded  # noqa: F401
from tests.training.conftest import jobs  # noqa: F401
