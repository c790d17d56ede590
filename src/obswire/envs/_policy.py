"""How a collector's policy reaches its workers, and gets random numbers of its own there.

The whole policy is pickled for each rollout, so that plain attributes travel too. Its arrays and
tensors stay out of the pickle. They go beside it on a `Latest`, as any weights do, and a worker
copies them from shared memory into those that it has already.
"""

import io
import pickle
import random
import sys
from contextvars import ContextVar
from typing import Any, TypedDict

import numpy as np
import threadpoolctl
from gymnasium import Space
from numpy.typing import NDArray
from ray import cloudpickle

from obswire._batch.tensors import to_tensors
from obswire._ray import unpickling
from obswire._tree.arrays import as_array, as_tensor, dtype_of, is_dense

_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_loading: ContextVar["PolicyCopy"] = ContextVar("loading")


class PolicyState(TypedDict):
    """A policy at one moment."""

    pickle: bytes
    arrays: list[NDArray[Any]]


def state_of(policy: Any) -> PolicyState:
    """Its arrays are views where they can be, so publish it before the policy changes."""
    if not callable(policy):
        raise TypeError(f"policy is a {type(policy).__name__}, which cannot be called.")
    file = io.BytesIO()
    pickler = _PolicyPickler(file)
    try:
        pickler.dump((policy, pickler.generators))  # that list is full once its turn has come
    except Exception as error:
        raise TypeError(
            f"The policy cannot be pickled, so no worker can get it: {error}"
        ) from error
    return {"pickle": file.getvalue(), "arrays": pickler.arrays}


class _PolicyPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[NDArray[Any]] = []
        self.generators: list[Any] = []
        self._torch: Any = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), self._torch
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return _array, (self._set_aside(value),)
        if torch is not None and (reduced := self._reduce_for_torch(value, torch)) is not None:
            return reduced
        # A space that has never been seeded has no generator yet.
        if isinstance(value, _GENERATORS) or (Space in kind.__mro__ and value._np_random is None):
            self.generators.append(value)
        return super().reducer_override(value)

    def _reduce_for_torch(self, value: Any, torch: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if is_dense(value) and not dtype_of(value).hasobject:
                flags = kind is not torch.Tensor, value.requires_grad
                return _tensor, (self._set_aside(as_array(value)), *flags), vars(value) or None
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

    def _set_aside(self, array: NDArray[Any]) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1


def _array(index: int) -> NDArray[Any]:
    return _loading.get().arrays[index]


def _tensor(index: int, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    tensor = as_tensor(_array(index))
    copy = _loading.get()
    if copy.device != "cpu":
        if index not in copy.moved:
            copy.moved[index] = tensor.to(copy.device)
        tensor = copy.moved[index].detach()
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


class PolicyCopy:
    """A worker's policy, which takes numpy arrays. `Latest.load_into` and `rebuild` renew it."""

    def __init__(self, device: str, seeds: np.random.SeedSequence, threads: int) -> None:
        self.device, self._seeds, self._threads = device, seeds, threads
        self.arrays: list[NDArray[Any]] = []
        self.moved: dict[int, Any] = {}  # the arrays that have become tensors on `device`
        self._pickle, self._has_new_code = b"", True
        self._policy: Any = None
        self._torch: Any = None
        self._is_module, self._module_count = False, 0
        np.random.seed(self._seed(32))
        random.seed(self._seed())

    def load_state_dict(self, state: PolicyState) -> None:
        arrays = state["arrays"]
        if state["pickle"] != self._pickle or _forms(arrays) != _forms(self.arrays):
            self._pickle, self._has_new_code = state["pickle"], True
            self.arrays, self.moved = [np.array(array) for array in arrays], {}
            return
        for index, array in enumerate(arrays):
            np.copyto(self.arrays[index], array)
        for index, tensor in self.moved.items():
            tensor.copy_(as_tensor(self.arrays[index]))

    def rebuild(self) -> None:
        """Make the policy anew around its arrays, so that it forgets what it has done to itself.

        A script's classes are loaded again only if something has changed, such as a global that
        they use. Otherwise they keep their code, and so whatever has been compiled from it.
        """
        loads = unpickling.loads_anew if self._has_new_code else unpickling.loads
        before = _loading.set(self)
        try:
            self._policy, generators = loads(self._pickle)
        finally:
            _loading.reset(before)
        self._has_new_code = False
        self._prepare_libraries()
        self._is_module = self._torch is not None and isinstance(
            self._policy, self._torch.nn.Module
        )
        for generator in generators:
            self._reseed(generator)

    def __call__(self, *inputs: Any) -> Any:
        if self._torch is None:
            return self._policy(*inputs)
        if self._is_module:
            inputs = to_tensors(inputs, None if self.device == "cpu" else self.device)
        with self._torch.no_grad():
            return self._policy(*inputs)

    def _prepare_libraries(self) -> None:
        """Each would start a thread for every core, in every worker."""
        if len(sys.modules) == self._module_count:
            return
        if self._torch is None and (torch := sys.modules.get("torch")) is not None:
            self._torch = torch
            torch.manual_seed(self._seed())
            torch.set_num_threads(min(torch.get_num_threads(), self._threads))
        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            library.set_num_threads(min(library.num_threads or 1, self._threads))
        self._module_count = len(sys.modules)

    def _reseed(self, generator: Any) -> None:
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(self._seed()).state
        elif isinstance(generator, Space):
            generator._np_random = np.random.default_rng(self._seed())
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(self._seed(32))
        else:
            generator.manual_seed(self._seed())

    def _seed(self, bits: int = 64) -> int:
        """One that no other generator has, in any worker."""
        return int(self._seeds.spawn(1)[0].generate_state(1, np.uint64)[0]) >> (64 - bits)


def _forms(arrays: list[NDArray[Any]]) -> list[tuple[Any, ...]]:
    return [(array.shape, array.dtype) for array in arrays]
