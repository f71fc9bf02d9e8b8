import inspect
from collections.abc import Callable
from typing import Any


def if_taken(function: Callable, **keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in inspect.signature(function).parameters}
