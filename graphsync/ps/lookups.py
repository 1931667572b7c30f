"""Has a step fetch each distinct row of a table from the ps once, however often its id comes."""

from __future__ import annotations

from graphsync.analysis import ancestry
from graphsync.compat import Operation, tf
from graphsync.ops.lowering.extension import Extension
from graphsync.ps.arrivals import GATHERS
from graphsync.ps.limits import job_of


def gathers_rows(op: Operation) -> bool:
    """Whether this op of a ps takes rows of a variable, by ids that come from the worker."""
    if op.type not in GATHERS or op.node_def.attr["batch_dims"].i:
        return False
    is_by_rows = op.type == "ResourceGather" or tf.get_static_value(op.inputs[2]) == 0
    is_table = ancestry.origin(op.inputs[0]).type in ancestry.VARIABLES
    return is_by_rows and is_table and job_of(op.inputs[1].op) != "ps"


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
