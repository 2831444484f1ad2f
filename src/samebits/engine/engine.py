"""The loop on a thread of its own, behind methods that any thread may call."""

import atexit
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from functools import partial

from samebits.engine.interlude import Interlude, Settle
from samebits.engine.job import Job, wake
from samebits.engine.loop import Loop
from samebits.errors import DeviceLostError, EngineStoppedError, without_message

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.stats = loop.stats
        self.stopped: str | None = None  # Why it takes no more jobs.
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._admission = threading.RLock()
        self.leases = loop.leases
        loop.tiers.on_answer = loop.leases.on_revoke = self._wake
        self._thread = threading.Thread(target=self._run, name="samebits-engine", daemon=True)
        self._thread.start()
        self._process = os.getpid()
        atexit.register(self.shutdown)  # Native threads must not outlive their memory.

    @property
    def is_holding(self) -> bool:
        return self._loop.is_holding

    def submit(self, *jobs: Job) -> None:
        self._send(partial(self._add, jobs))

    def between_steps(self, action: Callable[[], None], settle: Settle = "keep") -> None:
        """Wait until the loop has done this, with no plan in flight. One caller at a time."""
        interlude = Interlude(action, settle)
        self._send(partial(self._loop.interrupt, interlude))
        try:
            interlude.done.result()
        except KeyboardInterrupt:
            if interlude.done.cancel():
                self._commands.put(partial(self._loop.interrupt, Interlude(lambda: None)))
            else:
                interlude.done.exception()
            raise

    def check_caller(self) -> None:
        if os.getpid() != self._process:
            raise EngineStoppedError(
                "an engine's threads do not survive a fork; make the LLM in this process"
            )
        if threading.current_thread() is self._thread:
            raise RuntimeError("a logits processor cannot call the engine that waits for it")
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def _send(self, command: Callable[[], None]) -> None:
        self.check_caller()
        with self._admission:
            self.check_caller()
            self._commands.put(command)

    def abort(self, job: Job) -> None:
        """Its unfinished choices end as cancelled, with the tokens that they have."""
        if not job.finished:
            self._commands.put(partial(self._abort, job))

    def resume_job(self, job: Job) -> None:
        """For `Job.on_resume`: the reader of a paused job has caught up."""
        self._commands.put(partial(self._loop.apply_backpressure, job))

    def shutdown(self) -> None:
        """Fail the jobs that are left, and free the device."""
        self.stop()
        self._thread.join()

    def stop(self, reason: str = "the engine has shut down") -> None:
        """The same without waiting, so it is safe in a finalizer, whichever thread runs that."""
        with self._admission:
            self.stopped = self.stopped or reason
            self._wake()

    def lose_device(self, error: DeviceLostError) -> None:
        """For a runner that finds out while the loop is idle."""

        def fail() -> None:
            if not self.stopped:
                raise error

        logger.critical("The engine has failed: %s", error)
        self._commands.put(fail)

    def _add(self, jobs: tuple[Job, ...]) -> None:
        for job in jobs:
            if self.stopped:
                job.fail(EngineStoppedError(self.stopped))
                wake([job])
            else:
                self._loop.add(job)

    def _abort(self, job: Job) -> None:
        if not self.stopped:
            self._loop.abort(job)

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _run(self) -> None:
        is_sound = True
        try:
            while not self.stopped:
                self._run_commands()
                if not self._loop.iterate():
                    self._await_command()
        except DeviceLostError as error:
            self.stop(str(error))
            is_sound = False
        except Exception as error:
            logger.critical("The engine has failed\n%s", without_message(error))
            self.stop(f"the engine has failed with {type(error).__name__}")
            is_sound = False
        self._run_commands()
        self._loop.close(str(self.stopped), is_sound)
        atexit.unregister(self.shutdown)

    def _run_commands(self) -> None:
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _await_command(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._commands.get(timeout=self._loop.seconds_to_deadline())()
        self.stats.start_clock()
