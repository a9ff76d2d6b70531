"""Where ministack 1.5.33 differs from AWS in a way that matters here, made to follow AWS."""

from collections.abc import Callable
from typing import Any

from ministack import app
from ministack.core import lambda_runtime

_PATCHES: list[Callable[[], None]] = []
patch = _PATCHES.append  # decorates a function for `apply` to call


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function with the decorated one, which gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def edit_worker_script(old: str, new: str) -> None:
    """Edits the script of ministack's Python worker, the process that runs a function."""
    before, after = lambda_runtime._PYTHON_WORKER_SCRIPT.split(old)
    lambda_runtime._PYTHON_WORKER_SCRIPT = before + new + after


def is_python(worker: Any) -> bool:
    return bool(worker.config["Runtime"].startswith("python"))


def apply() -> None:
    from claimcheck.local.patches import functions, services, storage  # noqa: F401

    app._port_is_bindable = lambda host, port: False  # or TLS also takes port 443
    for each in _PATCHES:
        each()
