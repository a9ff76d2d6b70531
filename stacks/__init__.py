"""The infrastructure: settings, the storage stack and the consumers stack."""

from stacks.consumer import Consumer
from stacks.consumers_stack import ConsumersStack
from stacks.settings import Settings, SettingsError
from stacks.storage_stack import StorageStack

__all__ = ["Consumer", "ConsumersStack", "Settings", "SettingsError", "StorageStack"]
