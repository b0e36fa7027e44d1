"""The function that makes the nodes of each kind of subplan."""

from collections.abc import Callable, Mapping
from typing import Any

from asyncexec.nodes.base import Node
from asyncexec.planner.logical.partition_subplans import Hashed, Partitioned, Sorted
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.step_subplans import (
    CheckedKeys,
    Conditional,
    DeferredChecks,
    Forbidden,
    Obstacles,
    Paired,
    Stepwise,
    Strayed,
    Switched,
    Translated,
)
from asyncexec.planner.logical.subplans import (
    Batched,
    Choice,
    Compared,
    Concat,
    Evaluation,
    Exchange,
    FileRead,
    Local,
    Offered,
    OneRow,
    Shared,
    UniqueKeys,
)
from asyncexec.planner.logical.unique_subplans import KeptUnique
from asyncexec.planner.logical.write_subplans import (
    CheckedInsert,
    CopyIn,
    CopySource,
    Dispatch,
    DrawnKeys,
    FirstLocked,
    Located,
    Replication,
    RoutedInsert,
)
from asyncexec.planner.physical import (
    copying,
    executor_side,
    files,
    parents,
    partitions,
    remote,
    steps,
    unique,
    writes,
)
from asyncexec.planner.physical.planner import PhysicalPlanner

BUILDERS: Mapping[type[Subplan], Callable[[PhysicalPlanner, Any], Node]] = {
    Exchange: remote.build_exchange,
    Evaluation: remote.build_evaluation,
    Partitioned: partitions.build_partitioned,
    Hashed: partitions.build_hashed,
    Sorted: partitions.build_sorted,
    Dispatch: remote.build_dispatch,
    Local: executor_side.build_local,
    Concat: executor_side.build_concat,
    Compared: executor_side.build_compared,
    UniqueKeys: executor_side.build_unique_keys,
    OneRow: executor_side.build_one_row,
    Shared: executor_side.build_shared,
    Offered: executor_side.build_offered,
    Batched: executor_side.build_batched,
    Choice: executor_side.build_choice,
    FileRead: files.build_file_read,
    Replication: writes.build_replication,
    CheckedInsert: writes.build_checked_insert,
    Located: parents.build_located,
    DrawnKeys: writes.build_drawn_keys,
    RoutedInsert: writes.build_routed_insert,
    FirstLocked: writes.build_first_locked,
    Stepwise: steps.build_stepwise,
    Conditional: steps.build_conditional,
    Switched: steps.build_switched,
    Forbidden: steps.build_forbidden,
    Translated: steps.build_translated,
    Strayed: steps.build_strayed,
    CheckedKeys: steps.build_checked_keys,
    Paired: steps.build_paired,
    Obstacles: steps.build_obstacles,
    DeferredChecks: steps.build_deferred_checks,
    CopySource: copying.build_copy_source,
    KeptUnique: unique.build_kept_unique,
    CopyIn: copying.build_copy_in,
}
