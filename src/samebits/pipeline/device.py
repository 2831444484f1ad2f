"""A pipeline as a device."""

from collections.abc import Callable, Iterable

from samebits.backends.device import LocalDevice, Room, Seat
from samebits.backends.program import Program
from samebits.backends.tensors import slot_bytes
from samebits.config import Settings
from samebits.core.geometry import Geometry
from samebits.devices import open_device
from samebits.errors import DeviceLostError, StartupError
from samebits.pipeline.local import place_locally
from samebits.pipeline.partition import StageProgram, partition
from samebits.pipeline.remote import Placed, RemoteStage
from samebits.pipeline.runner import PipelineRunner
from samebits.pipeline.wire import describe_program


class Pipeline:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stages: list[RemoteStage] = []
        self.on_loss: Callable[[DeviceLostError], None] = lambda _: None

    def start(self, program: Program, seat: Seat) -> None:
        self._partition(program)  # A mistake there should not wait for the processes.
        calls, values = [], self._settings.model_dump(mode="json", exclude={"orchestrator_type"})
        if self._settings.has_ray_stages and "num_threads" not in self._settings.model_fields_set:
            del values["num_threads"]  # Each stage resolves it on its own node.
        for index, placed in enumerate(self._place(seat)):
            self._stages.append(
                RemoteStage(f"pipeline stage {index}", placed, lambda error: self.on_loss(error))
            )
            calls.append(
                self._stages[-1].submit("set_up", values, placed.seat, placed.cores, placed.node_share)
            )
        (numerics, self.rows_per_pass), *others = (call.result() for call in calls)
        if other := next((theirs for theirs, _ in others if theirs != numerics), None):
            raise StartupError(f"the stages would round differently: one has {numerics}, and another {other}")
        self.numerics: tuple[str, ...] = tuple(numerics)

    def room(self, programs: list[Program]) -> Room:
        """The other programs run in this process, beside the first stage."""
        needs = [[part.program] for part in self._partition(programs[0])]
        needs[0] += programs[1:]
        calls = [
            stage.submit("room", list(map(describe_program, own)))
            for stage, own in zip(self._stages, needs, strict=True)
        ]
        return Room(*map(min, zip(*(call.result() for call in calls), strict=True)))

    def open(self, program: Program, geometry: Geometry) -> PipelineRunner:
        parts, groups = self._partition(program), program.kv_groups()
        pairs = zip(self._stages, parts, strict=True)
        for call in [stage.submit("open", describe_program(part.program), geometry) for stage, part in pairs]:
            call.result()
        size = slot_bytes(groups, geometry.block_size, self._settings.dtype)
        return PipelineRunner(self._stages, parts, groups.num_slots, size)

    def beside_first_stage(self, seat: Seat) -> LocalDevice:
        """For a draft model, which runs in this process."""
        return open_device(
            self._settings, Seat(seat.number * len(self._stages), seat.total * len(self._stages))
        )

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _place(self, seat: Seat) -> Iterable[Placed]:
        count, num_threads = self._settings.pipeline_parallel_size, self._settings.num_threads
        assert num_threads
        if not self._settings.orchestrator_type:
            return (place_locally(index, count, num_threads, seat) for index in range(count))
        from samebits.pipeline.ray_stages import place_on_ray  # Ray is optional, and slow to import.

        return place_on_ray(self._settings)

    def _partition(self, program: Program) -> list[StageProgram]:
        return partition(program, self._settings.pipeline_parallel_size, self._settings.pp_partition)
