import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.data)


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and reference values, which is not part of the repository."""
    folder = Path(os.environ.get("SURPRISE_PPL_SHARED", ROOT.parent / "shared"))
    if not (folder / "reference").is_dir():
        pytest.skip("no reference data: set SURPRISE_PPL_SHARED to the folder that holds it")
    return folder


@pytest.fixture
def compilations():
    """A list that gains an entry each time JAX compiles a program."""
    import jax.monitoring

    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
