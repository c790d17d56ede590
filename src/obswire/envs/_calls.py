"""The functions of an environment that callers have a worker run."""

from typing import Any


def get(env: Any, name: str) -> Any:
    """An attribute of the outermost wrapper that has it. PettingZoo's look by themselves."""
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def has(env: Any, name: str) -> bool:
    try:
        get(env, name)
    except AttributeError:
        return False
    return True


def call(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    return get(env, name)(*args, **kwargs)


def call_or_get(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    found = get(env, name)
    return found(*args, **kwargs) if callable(found) else found


def check_name(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"`call` cannot be used for `{name}`. Use `{name}` directly.")


def set_inner(env: Any, name: str, value: Any) -> None:
    """Set an attribute where `get` finds it."""
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env if name in vars(env) else env.unwrapped, name, value)
