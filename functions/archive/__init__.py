"""Keeps a verified copy of every version."""
