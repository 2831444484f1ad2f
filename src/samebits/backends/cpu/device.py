"""The CPU as a device."""

from samebits.backends.cpu.library import load_library
from samebits.backends.cpu.runner import NUMERICS, CpuRunner
from samebits.backends.cpu.threads import Team
from samebits.backends.device import Room
from samebits.backends.program import Program
from samebits.backends.tensors import bytes_per_token
from samebits.core.geometry import Geometry
from samebits.machine import usable_memory


class Cpu:
    rows_per_pass = 16

    def __init__(
        self, dtype: str, max_num_tokens: int, memory_fraction: float, num_threads: int, is_int8: bool
    ) -> None:
        self.numerics: tuple[str, ...] = (NUMERICS, "int8") if is_int8 else (NUMERICS,)
        self._is_int8 = is_int8
        self._dtype, self._max_num_tokens = dtype, max_num_tokens
        self._fraction, self._num_threads = memory_fraction, num_threads
        self._team: Team | None = None

    def room(self, programs: list[Program]) -> Room:
        most = usable_memory() // bytes_per_token(programs[0], self._dtype)
        return Room(int(most * self._fraction), most)

    def open(self, program: Program, geometry: Geometry) -> CpuRunner:
        return CpuRunner(
            program,
            geometry,
            self._dtype,
            self._is_int8,
            self._max_num_tokens,
            self._num_threads,
            self._own_team,
        )

    def _own_team(self) -> Team:
        # Runners share one, or each team would spin on the other's cores.
        self._team = self._team or Team(load_library(self._dtype), self._num_threads)
        return self._team
