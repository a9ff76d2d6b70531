import functools
import gc

import botocore.session
import pytest

from tests.support.isolation import isolate
from tests.support.tiers import mark_tiers

isolate()
# Otherwise every new session parses megabytes of service models again.
botocore.session.create_loader = functools.cache(botocore.session.create_loader)
# At the default of 700, the collector keeps walking the loaded service models.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_tiers(items)
    # Tests that share a costly fixture go to one worker.
    for item in items:
        for fixture in {"stage", "host", "synth", "installed"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))
