"""How threads share a step: the two entry points of the compiled code.

A step is a run of phases, one for each op, and every task has a ticket from one count that never
resets. A phase may start once `DONE` reaches its first ticket, so no barrier waits for a thread
that holds no task, and a thread may join or leave at any time. Each thread claims from a share of
its own first, which keeps its memory stream contiguous, and then from the others' shares.
"""

from samebits.backends.cpu.kernels.attention import attend, merge_spans
from samebits.backends.cpu.kernels.experts import (
    choose,
    combine,
    count_expert_tasks,
    dispatch,
    expert_linear,
    sort_choices,
)
from samebits.backends.cpu.kernels.functions import ceil_div
from samebits.backends.cpu.kernels.linear import count_tasks, linear
from samebits.backends.cpu.kernels.pages import store_kv
from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    i64_at,
    op_at,
    phase_at,
    sleep_microseconds,
    step_at,
    team_at,
)
from samebits.backends.cpu.kernels.rows import (
    TASK_ROWS,
    angles,
    copy_block,
    embed,
    norm_rows,
    quantize_rows,
    rows_of_task,
)
from samebits.backends.cpu.kernels.sampling import pick_token
from samebits.backends.cpu.kernels.target import FLUSH_TO_ZERO, kernel, pause, swap_float_mode
from samebits.backends.cpu.layout import (
    COUNTER_STRIDE,
    DONE,
    FIRST_CLAIM,
    LOGIT_ROWS,
    OP,
    RETIRED,
    SUBMITTED,
    Kind,
)

OP_BYTES = OP.itemsize
# A task is over well within this many spins, unless its thread has lost its core. Sleeping then
# frees this core for it.
TASK_SPINS = 4_000
MAX_CLAIM = 16
IDLE_SPINS = 20_000  # Long enough to bridge the scheduling of a step when overlap is off.


@kernel
def _count_tasks(op: Record, step: Record, num_rows: int) -> int:
    items = step.num_read_items if op.reads_only else step.num_items
    if op.kind == Kind.LINEAR:
        return count_tasks(op, num_rows) if num_rows else 0
    if op.kind == Kind.EXPERT_LINEAR:
        return count_expert_tasks(op, num_rows)
    if op.kind == Kind.NORM or op.kind == Kind.CHOOSE or op.kind == Kind.DISPATCH or op.kind == Kind.COMBINE:
        return ceil_div(num_rows, TASK_ROWS)
    if op.kind == Kind.QUANTIZE:
        return ceil_div(num_rows * op.group, TASK_ROWS)
    if op.kind == Kind.SORT_CHOICES:
        return min(num_rows, 1)
    if op.kind == Kind.ATTEND:
        return items * op.kv_heads * step.num_spans
    if op.kind == Kind.STORE_KV or op.kind == Kind.MERGE_SPANS:
        return items * op.kv_heads * (op.kind == Kind.STORE_KV or step.num_spans > 1)
    if op.kind == Kind.PICK:
        return num_rows
    return step.num_copies if op.kind == Kind.COPY else items


@kernel
def _run_task(phase: Record, task: int, share: tuple[int, int, int], held: int) -> int:
    """`held` is the panel that this thread has expanded in this phase. Return the one that it has now."""
    op, step = op_at(phase.op)[0], step_at(phase.step)[0]
    scratch = step.scratch + share[0] * step.scratch_bytes
    if op.kind == Kind.LINEAR:
        return linear(op, phase, task, share, held, scratch)
    if op.kind == Kind.EXPERT_LINEAR:
        expert_linear(op, phase.num_rows, task, share, scratch)
    elif op.kind == Kind.NORM:
        norm_rows(op, phase.num_rows, task)
    elif op.kind == Kind.QUANTIZE:
        quantize_rows(op, rows_of_task(phase.num_rows * op.group, task), scratch)
    elif op.kind == Kind.STORE_KV:
        store_kv(op, step, task, scratch)
    elif op.kind == Kind.ATTEND:
        attend(op, step, task, scratch)
    elif op.kind == Kind.MERGE_SPANS:
        merge_spans(op, step, task)
    elif op.kind == Kind.PICK:
        pick_token(op, step, phase.first_row, task, scratch)
    elif op.kind == Kind.CHOOSE:
        choose(op, phase.num_rows, task, scratch)
    elif op.kind == Kind.SORT_CHOICES:
        sort_choices(op, phase.num_rows, scratch)
    elif op.kind == Kind.DISPATCH:
        dispatch(op, phase.num_rows, task)
    elif op.kind == Kind.COMBINE:
        combine(op, phase.num_rows, task)
    elif op.kind == Kind.EMBED:
        embed(op, step, task, scratch)
    elif op.kind == Kind.ANGLES:
        angles(op, step, task)
    else:
        copy_block(step, task)
    return 0


@kernel
def _append(team: Record, number: int, op: int, step: int, first_row: int, num_rows: int) -> int:
    """Write phase `number` unless it would be empty. Return the next number."""
    tasks = _count_tasks(op_at(op)[0], step_at(step)[0], num_rows)
    if not tasks:
        return number
    phase = phase_at(team.phases)[number % team.capacity]
    phase.start, phase.end = team.tickets, team.tickets + tasks
    phase.op, phase.step, phase.first_row, phase.num_rows = op, step, first_row, num_rows
    team.tickets += tasks
    return number + 1


def submit(team_address: int, ops: int, num_ops: int, step_address: int) -> int:
    """Queue a step. Return the number of the phase after its last."""
    team, step = team_at(team_address)[0], step_at(step_address)[0]
    number = i64_at(team.counters)[SUBMITTED]
    # The last two ops of a whole model make logits and use them up, a slice at a time.
    num_plain = num_ops - 2 * (op_at(ops)[num_ops - 1].kind == Kind.PICK)
    for index in range(num_plain):
        num_rows = step.num_reads if op_at(ops)[index].reads_only else step.num_rows
        number = _append(team, number, ops + index * OP_BYTES, step_address, 0, num_rows)
    for first in range(0, step.num_reads, LOGIT_ROWS):
        for index in range(num_plain, num_ops):
            num_rows = min(LOGIT_ROWS, step.num_reads - first)
            number = _append(team, number, ops + index * OP_BYTES, step_address, first, num_rows)
    atomic_store(i64_at(team.counters) + SUBMITTED, number)
    return number


@kernel
def _await_tickets(counters: Pointer, tickets: int) -> None:
    spins = 0
    while atomic_load(counters + DONE) < tickets:
        spins += 1
        if spins < TASK_SPINS:
            pause()
        else:
            sleep_microseconds(20)


@kernel
def _await_phase(counters: Pointer, number: int) -> bool:
    for _ in range(IDLE_SPINS):
        if atomic_load(counters + SUBMITTED) > number:
            return True
        pause()
    return False


@kernel
def _take_part(team: Record, phase: Record, start: int, end: int, thread: int) -> None:
    """Run tasks until none is left to claim. Only a claim makes it safe to read `phase`."""
    counters, finished, held = i64_at(team.counters), 0, 0
    for turn in range(team.size):
        owner = (thread + turn) % team.size
        first = start + ceil_div((end - start) * owner, team.size)
        last = start + ceil_div((end - start) * (owner + 1), team.size)
        claimed = counters + FIRST_CLAIM + owner * COUNTER_STRIDE
        while first < last:
            seen = atomic_load(claimed)
            first = max(first, seen)
            # A claim waits for the last task's stores, so take several while many are left.
            count = min(1 + (last - first) // 16, MAX_CLAIM)
            if first < last and compare_and_swap(claimed, seen, first + count):
                share = (thread, team.size, last - start if turn == 0 else 0)
                for task in range(first - start, first - start + count):
                    held = _run_task(phase, task, share, held)
                first, finished = first + count, finished + count
    if finished:
        atomic_add(counters + DONE, finished)


def work(team_address: int, thread: int, until: int, _: int) -> int:
    """Work until phase `until` has been reached or the queue stays empty. Return the next phase.

    Thread 0 is the one that submits. When it returns, the phases before `until` are finished.
    """
    team = team_at(team_address)[0]
    counters, mode = i64_at(team.counters), swap_float_mode(FLUSH_TO_ZERO)
    number = reached = 0
    while number < until and _await_phase(counters, number):
        phase = phase_at(team.phases) + number % team.capacity
        start, end = atomic_load(i64_at(phase)), atomic_load(i64_at(phase) + 1)
        # A thread that has fallen behind may just have read a slot that is being written again.
        retired = atomic_load(counters + RETIRED)
        if number >= retired:
            _await_tickets(counters, start)
            _take_part(team, phase[0], start, end, thread)
            reached = end
        number = max(number + 1, retired)
    if thread == 0:
        _await_tickets(counters, reached)
        atomic_add(counters + RETIRED, max(0, until - counters[RETIRED]))
    swap_float_mode(mode)
    return number
