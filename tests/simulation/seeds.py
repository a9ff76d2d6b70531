from tests.simulation.command import simulate

__all__ = ["simulate"]
