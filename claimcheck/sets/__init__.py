"""Gathering the members of a set from their rows: the files of a folder, or the parts of a file."""
