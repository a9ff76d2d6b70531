import pytest

from benchmarks import chaos


@pytest.mark.scale
def test_a_small_chaos_run_loses_nothing():
    figures = chaos.run(uploads=50, seed=1)
    assert {name: figures[name] for name in chaos.FAULTS} == dict.fromkeys(chaos.FAULTS, 0)
    assert (figures["versions"], figures["workers killed"]) == (50, 1)
    assert (figures["done"], figures["skipped"]) == (37 + 49 + 37, 8)
    assert any(name.endswith("calls failed") for name in figures)
