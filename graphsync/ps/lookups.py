"""Has a step fetch each distinct row of a table from the ps once, however often its id comes."""

from __future__ import annotations

from typing import Collection

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops.lowering.extension import Extension
from graphsync.ps.limits import job_of


def find(
    ops: set[Operation], candidates: Collection[Operation], ends: set[Operation]
) -> dict[Operation, Tensor]:
    """The candidates that gather rows for this worker, with the tensors that leave the ps."""
    found = {}
    for op in filter(_gathers_rows, candidates):
        chain, users = [op], [user for user in op.outputs[0].consumers() if user in ops]
        while len(users) == 1 and users[0].type == "Identity" and job_of(users[0]) == "ps":
            chain.append(users[0])
            users = [user for user in chain[-1].outputs[0].consumers() if user in ops]
        is_plain = not any(each.control_inputs or each in ends for each in chain)
        if is_plain and all(job_of(user) != "ps" for user in users):
            found[op] = chain[-1].outputs[0]
    return found


def _gathers_rows(op: Operation) -> bool:
    if op.type not in ("GatherV2", "ResourceGather") or job_of(op) != "ps":
        return False
    is_by_rows = op.type == "ResourceGather" or tf.get_static_value(op.inputs[2]) == 0
    is_table = ancestry.origin(op.inputs[0]).type in ancestry.VARIABLES
    if not (is_by_rows and is_table) or op.node_def.attr["batch_dims"].i:
        return False
    return job_of(op.inputs[1].op) != "ps" and not compat.is_in_control_flow(op)


def add_distinct(nodes: Extension, gather: Operation, device: str) -> str:
    """Returns a tensor with the value of that op's."""
    ids, dtype = gather.inputs[1], gather.outputs[0].dtype
    flat = nodes.reshape(ids.name, ids.dtype, [-1], device)
    unique = nodes.add("Unique", [flat], device, T=ids.dtype)
    rows = nodes.copy(gather)
    rows.name += "/distinct"
    rows.input[1] = unique
    shape = nodes.add("Shape", [ids.name], device, T=ids.dtype)
    places = nodes.add("Reshape", [f"{unique}:1", shape], device, T=tf.int32)
    return nodes.add("Gather", [rows.name, places], device, Tparams=dtype, Tindices=tf.int32) + ":0"
