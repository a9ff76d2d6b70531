"""Stages with sets of files: folders, and the parts of a file."""
