"""A collector's policy in a worker: calling it, and giving it random numbers of its own."""

import random
import re
import sys
from typing import Any

import numpy as np
import threadpoolctl
from gymnasium import Space

from obswire._batch.tensors import to_tensors
from obswire.envs._policy_state import PolicyLoader

_FLOAT64_ADVICE = (
    "A module gets observations and states in their own dtypes. If one is float64, as in MuJoCo "
    "or from `np.zeros`, call `.float()` on it in `forward`."
)


class PolicyCopy:
    """A worker's policy, which takes numpy arrays. Its `loader` and `rebuild` renew it."""

    def __init__(self, device: str, seeds: np.random.SeedSequence, threads: int) -> None:
        self.loader, self._seeds, self._threads = PolicyLoader(device), seeds, threads
        self._device = None if device == "cpu" else device
        self._policy: Any = None
        self._torch: Any = None
        self._is_module, self._module_count = False, 0
        np.random.seed(self._seed(32))
        random.seed(self._seed())

    def rebuild(self) -> None:
        """Make the policy anew, so that it forgets what it has done to itself."""
        self._policy, generators = self.loader.load()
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
            inputs = to_tensors(inputs, self._device)
        try:
            with self._torch.no_grad():
                return self._policy(*inputs)
        except (RuntimeError, ValueError) as error:
            if self._is_module and re.search("[Dd]ouble|float64", str(error)):
                error.add_note(_FLOAT64_ADVICE)
            raise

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
