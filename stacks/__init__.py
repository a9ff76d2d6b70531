"""What the insurance app adds around ClaimCheck: its settings, and a stack for the payloads."""

from stacks.settings import Settings
from stacks.storage_stack import StorageStack

__all__ = ["Settings", "StorageStack"]
