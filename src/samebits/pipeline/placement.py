"""Divides a node of a cluster among processes. It needs no Ray."""

from typing import NamedTuple

from samebits.machine import usable_cores


class NodeShare(NamedTuple):
    """The part of a node that one stage or worker has."""

    node_cpu_count: int  # The node's total, whether free or reserved.
    process_count: int  # The stages or workers on that node, itself included.

    def count_cores(self) -> int:
        """Call it on the node, whose affinity or cgroup may allow fewer cores than Ray was told of."""
        return max(1, min(self.node_cpu_count, usable_cores()) // self.process_count)
