"""Running the real stacks on an emulator. Nothing outside this folder knows about it."""
