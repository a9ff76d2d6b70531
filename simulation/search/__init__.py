"""Plays a scenario through every schedule within a bound. The scripts are in `../scenarios/`.

- `stage` is what a script works on, with `commands`, `handlers` and `workers`.
- `actors` runs the product's code up to each of its calls, and `world` makes those calls.
- `moves` says what can happen next, and `schedules` tries all of it.
"""
