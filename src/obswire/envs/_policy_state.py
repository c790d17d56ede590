"""How a collector's policy is pickled, and unpickled in its workers.

The whole policy is pickled for each rollout, so that plain attributes travel too. Its arrays and
tensors stay out of the pickle. They go beside it on a `Latest`, as any weights do, and a worker
copies them from shared memory into those that it has already.

A script's classes travel in the pickle as well. A worker loads one again only if it has changed,
since that resets its attributes and discards whatever has been compiled from its code.
"""

import hashlib
import io
import pickle
import random
import secrets
import sys
from contextvars import ContextVar
from typing import Any, NoReturn, TypedDict

import numpy as np
from gymnasium import Env, Space
from numpy.typing import NDArray
from ray import cloudpickle

from obswire._ray import unpickling
from obswire._tree.arrays import as_array, as_tensor, dtype_of, is_dense

_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_loading: ContextVar["PolicyLoader"] = ContextVar("loading")


class PolicyState(TypedDict):
    """A policy at one moment."""

    pickle: bytes
    arrays: list[NDArray[Any]]
    digests: dict[str, bytes]  # of the classes in the pickle, by name


def state_of(policy: Any, left_behind: set[type]) -> PolicyState:
    """Its arrays are views where they can be, so publish it before the policy changes.

    Instances of the classes that are `left_behind` do not travel, and cannot be used in a worker.
    """
    if not callable(policy):
        raise TypeError(f"policy is a {type(policy).__name__}, which cannot be called.")
    pickler = _PolicyPickler(left_behind)
    try:
        pickled = pickler.dumps((policy, pickler.generators))  # that list is full by its turn
    except Exception as error:
        path = _unpicklable_part(getattr(policy, "__self__", policy), left_behind, set())
        raise TypeError(
            f"The policy cannot be pickled, so no worker can get it: {error}."
            + (f" Move `{path[1:]}` out of the object that acts." if path else "")
        ) from error
    digests: dict[str, bytes] = {}
    for cls, attributes in pickler.classes:
        described = _ClassPickler(pickler).dumps((cls, attributes, digests.get(cls.__name__)))
        digests[cls.__name__] = hashlib.sha256(described).digest()
    return {"pickle": pickled, "arrays": pickler.arrays, "digests": digests}


def _unpicklable_part(value: Any, left_behind: set[type], seen: set[int]) -> str:
    """The path of attributes that leads to it, such as ".logger.file"."""
    seen.add(id(value))
    for name, part in getattr(value, "__dict__", {}).items():
        try:
            if id(part) not in seen:
                _PolicyPickler(left_behind).dumps(part)
        except Exception:
            return f".{name}{_unpicklable_part(part, left_behind, seen)}"
    return ""


class _PolicyPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, left_behind: set[type]) -> None:
        self._file, self.left_behind = io.BytesIO(), left_behind
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[NDArray[Any]] = []
        self.generators: list[Any] = []
        self.classes: list[tuple[type, Any]] = []  # those that travel whole, with their attributes
        self.numbers: dict[int, int] = {}  # for each of those classes and arrays, by its `id`
        self._torch: Any = sys.modules.get("torch")

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), self._torch
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return _array, (self._set_aside(value),)
        if torch is not None and (reduced := self._reduce_for_torch(value, torch)) is not None:
            return reduced
        if not self.left_behind.isdisjoint(kind.__mro__):
            return _LeftBehind, (kind.__name__,)
        # A space that has never been seeded has no generator yet.
        if isinstance(value, _GENERATORS) or (Space in kind.__mro__ and value._np_random is None):
            self.generators.append(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            self.classes.append((value, reduced[2]))
            self.numbers[id(value)] = id(value)
        return reduced

    def _reduce_for_torch(self, value: Any, torch: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if is_dense(value) and not dtype_of(value).hasobject:
                flags = kind is not torch.Tensor, value.requires_grad
                return _tensor, (self._set_aside(value), *flags), vars(value) or None
        elif kind is torch.device and value.type != "cpu":
            return _device, ()
        elif kind is torch.Generator:
            self.generators.append(value)
            return torch.Generator, (value.device,)
        # These two kinds of module refuse to be pickled.
        elif isinstance(value, torch.jit.ScriptModule):
            return _script_module, (value.save_to_buffer(),)
        elif isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
            return object.__new__, (kind,), vars(value)
        return None

    def _set_aside(self, value: Any) -> int:
        self.numbers[id(value)] = len(self.arrays)
        self.arrays.append(as_array(value))
        return len(self.arrays) - 1


class _ClassPickler(_PolicyPickler):
    """Describes one class of a policy, with only a number for each array and each other class."""

    def __init__(self, policy: _PolicyPickler) -> None:
        super().__init__(policy.left_behind)
        self._known = policy.numbers

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._known:
            return int, (self._known[id(value)],)
        return super().reducer_override(value)

    def _set_aside(self, value: Any) -> int:
        """An array that was made just for this pickle counts as a change."""
        return secrets.randbits(64)


class _LeftBehind:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"The policy uses a {self._name} in a worker, but that stays with the learner. Give "
            "the policy just what it needs of it."
        )

    __getattr__ = __len__ = __iter__ = __next__ = _refuse


class PolicyLoader:
    """A worker's end. `Latest.load_into` gives it a version, of which `load` makes a policy."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.arrays: list[NDArray[Any]] = []
        self.moved: dict[int, Any] = {}  # the arrays that have become tensors on `device`
        self._pickle = b""
        self._digests: dict[str, bytes] = {}
        self._loaded: dict[str, bytes] = {}  # the digests of the classes as they are here

    def load_state_dict(self, state: PolicyState) -> None:
        self._pickle, self._digests, arrays = state["pickle"], state["digests"], state["arrays"]
        if _forms(arrays) != _forms(self.arrays):
            self.arrays, self.moved, self._loaded = [np.array(array) for array in arrays], {}, {}
            return
        for index, array in enumerate(arrays):
            np.copyto(self.arrays[index], array)
        for index, tensor in self.moved.items():
            tensor.copy_(as_tensor(self.arrays[index]))

    def load(self) -> tuple[Any, list[Any]]:
        """A new policy around the arrays, and the generators of random numbers in it."""
        loaded, self._loaded = self._loaded, {}  # which is right if this load fails halfway

        def is_outdated(cls: type) -> bool:
            """An environment's class never is, since environments may keep their state in it."""
            name = cls.__name__
            return not issubclass(cls, Env) and loaded.get(name, b"") != self._digests.get(name)

        before = _loading.set(self)
        try:
            policy, generators = unpickling.loads_anew(self._pickle, is_outdated)
        finally:
            _loading.reset(before)
        self._loaded = self._digests
        return policy, generators


def _forms(arrays: list[NDArray[Any]]) -> list[tuple[Any, ...]]:
    return [(array.shape, array.dtype) for array in arrays]


def _array(index: int) -> NDArray[Any]:
    return _loading.get().arrays[index]


def _tensor(index: int, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    tensor = as_tensor(_array(index))
    loader = _loading.get()
    if loader.device != "cpu":
        if index not in loader.moved:
            loader.moved[index] = tensor.to(loader.device)
        tensor = loader.moved[index].detach()
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _script_module(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved), _device())


def _device() -> Any:
    """An accelerator of the learner's stands for the workers' device."""
    import torch

    return torch.device(_loading.get().device)
