import pytest

from tests.support.isolation import isolate

isolate()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one worker."""
    for item in items:
        for fixture in {"stage", "adopted", "synth", "installed"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))
