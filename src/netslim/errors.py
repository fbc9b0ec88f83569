"""The one error that users can cause."""

import importlib
from types import ModuleType


class NetslimError(Exception):
    """A fault in what the user gave us. The message is one line: place, cause and remedy."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NetslimError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'Install it with: pip install "netslim[{extra}]"'
        ) from error


def brief(error: BaseException) -> str:
    """Another library's error as one line, to quote as the cause in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
