from tests.experiments.conftest import command  # noqa: F401
