"""The core: what a row is, how it may change, and what it needs. See docs/protocol.md."""
