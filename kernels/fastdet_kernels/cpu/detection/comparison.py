"""A comparison of several floats at once. LLVM's own vector loops only pay off on long rows."""

import math
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 16


def _any_outside(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    memory, offset, limit = arguments
    vector = ir.VectorType(ir.FloatType(), LANES)
    if not isinstance(signature.args[0], types.CPointer):
        memory = context.make_array(signature.args[0])(context, builder, memory).data
    first = builder.gep(memory, [offset])
    values = builder.load(builder.bitcast(first, vector.as_pointer()), align=4)
    limits = ir.Constant(vector, None)
    for lane in range(LANES):
        limits = builder.insert_element(limits, limit, ir.IntType(32)(lane))
    outside = builder.or_(
        builder.fcmp_unordered(">", values, limits),
        builder.fcmp_ordered("==", values, ir.Constant(vector, [-math.inf] * LANES)),
    )
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(outside, bits), bits(0))


def _typed(_: Any, memory: Any, offset: Any, limit: Any) -> Any:
    return types.boolean(memory, types.intp, types.float32), _any_outside


any_outside = cast(Any, intrinsic(_typed))
"""(fp32 memory, offset, limit): whether one of `LANES` values is NaN, -inf or above the limit."""
