"""The library's own deployed functions."""
