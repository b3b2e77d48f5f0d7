from tests.models.conftest import real_hub, seeded  # noqa: F401
