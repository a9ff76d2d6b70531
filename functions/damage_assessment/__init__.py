"""Judges whether a motor claim holds the evidence that an adjuster needs."""
