"""Writing machine code by running Python: whole numbers, loops, branches and subroutines.

A traced function runs once, while Numba compiles. Its arguments stand for values that will exist
later, and each operator on them emits one LLVM instruction. So Python's own `for` and `if` cost
nothing when the code runs, and a list of values becomes a set of registers. A loop or a branch
that has to happen at run time is written with `loop` or `when`.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BUILDER: ContextVar[Any] = ContextVar("BUILDER")
"""The LLVM builder of the function that is being traced."""
INT32, INT64 = ir.IntType(32), ir.IntType(64)

Whole: TypeAlias = "Int | int"
_Arguments = ParamSpec("_Arguments")


def emit() -> Any:
    return BUILDER.get()


class Value:
    """Something that exists at run time. `llvm` is the instruction that gives it."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def __bool__(self) -> bool:
        raise TypeError("this value exists only at run time: branch on it with `when`")


_Value = TypeVar("_Value", bound=Value)


def _operator(instruction: str, *condition: str) -> Callable[["Int", Whole], "Int"]:
    def apply(left: "Int", right: Whole) -> "Int":
        return Int(getattr(emit(), instruction)(*condition, *_alike(left, right)))

    return apply


class Int(Value):
    """A 64-bit integer or a truth value, or a vector of either. Division rounds towards zero."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = _operator("sub"), _operator("sdiv"), _operator("srem")
    __and__, __or__, __rshift__ = _operator("and_"), _operator("or_"), _operator("ashr")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    equals = _operator("icmp_signed", "==")


def as_int(number: Whole) -> Int:
    return number if isinstance(number, Int) else Int(INT64(number))


def repeated(scalar: Any, count: int) -> Any:
    """An LLVM vector with `scalar` in every element."""
    first = emit().insert_element(ir.VectorType(scalar.type, count)(None), scalar, INT32(0))
    return emit().shuffle_vector(first, first, ir.VectorType(INT32, count)(None))


def _alike(*numbers: Whole) -> list[Any]:
    """The numbers as LLVM values. If one is a vector, the others are repeated to its length."""
    values = [as_int(number).llvm for number in numbers]
    count = max(getattr(value.type, "count", 0) for value in values)
    return [x if getattr(x.type, "count", 0) == count else repeated(x, count) for x in values]


def where(condition: Int, if_true: Whole, if_false: Whole) -> Int:
    return Int(emit().select(*_alike(condition, if_true, if_false)))


def least(first: Int, second: Whole) -> Int:
    return where(first < second, first, second)


def greatest(first: Int, second: Whole) -> Int:
    return where(first > second, first, second)


class Variable(Generic[_Value]):
    """A value that a `loop` or a `when` changes. LLVM keeps it in a register."""

    def __init__(self, initial: _Value) -> None:
        self._kind, self._slot = type(initial), cgutils.alloca_once_value(emit(), initial.llvm)

    @property
    def value(self) -> _Value:
        return self._kind(emit().load(self._slot))

    @value.setter
    def value(self, new: _Value) -> None:
        emit().store(new.llvm, self._slot)


def loop(start: Whole, stop: Whole, step: Whole = 1, unrolled: bool = True) -> Iterator[Int]:
    """`range` at run time. The body of the `for` is traced once.

    `unrolled=False` forbids LLVM to unroll the loop, which would only slow a short one.
    """
    with cgutils.for_range_slice(emit(), *_alike(start, stop, step)) as (index, _):
        yield Int(index)
        last_block = emit().block
    if not unrolled:
        module = emit().module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        node = module.add_metadata([f"loop {len(module.metadata)}"])
        node.operands = node, hint  # A loop's node begins with itself.
        last_block.terminator.set_metadata("llvm.loop", node)


def when(condition: Int) -> Any:
    """`with when(condition):` is `if condition:` at run time."""
    return emit().if_then(condition.llvm)


def call(name: str, result_type: Any, *arguments: Any) -> Any:
    """Call one of LLVM's built-in functions on LLVM values."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return emit().call(cgutils.get_or_insert_function(emit().module, signature, name), arguments)


def traced(result: Any) -> Callable[[Callable[..., Int | None]], Any]:
    """Make a traced function callable from Numba. Arrays arrive as pointers to their data."""

    def decorate(function: Callable[..., Int | None]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else None
                if isinstance(kind, types.NoneType)
                else Int(value)
                for index, kind in enumerate(signature.args[0])
                for value in [builder.extract_value(packed[0], index)]
            ]
            outer = BUILDER.set(builder)
            answer = function(*arguments)
            BUILDER.reset(outer)
            return context.get_dummy_value() if answer is None else answer.llvm

        def typed(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return cast(Any, intrinsic(typed))

    return decorate


def subroutine(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Trace `function` once, and call that code, where each use would otherwise get a copy.

    Its arguments are positional: values, whole numbers, None, or named tuples of those.
    """
    name = f"{function.__module__}.{function.__name__}"

    @wraps(function)
    def call_it(*arguments: Any) -> None:
        values, module = [value.llvm for value in _flattened(arguments)], emit().module
        if name not in module.globals:
            signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            code = ir.Function(module, signature, name)
            code.linkage = "internal"
            code.attributes.add("noinline")
            outer = BUILDER.set(ir.IRBuilder(code.append_basic_block()))
            parameters, body = iter(code.args), function
            body(*(_rebuilt(argument, parameters) for argument in arguments))  # type: ignore[call-arg]
            emit().ret_void()
            BUILDER.reset(outer)
        emit().call(module.globals[name], values)

    return call_it  # type: ignore[return-value]


def _flattened(argument: Any) -> list[Value]:
    if isinstance(argument, tuple | None):
        return [value for part in argument or () for value in _flattened(part)]
    return [argument if isinstance(argument, Value) else as_int(argument)]


def _rebuilt(argument: Any, parameters: Iterator[Any]) -> Any:
    """`argument`, with a subroutine's next parameters in place of its values."""
    if argument is None:
        return None
    if isinstance(argument, tuple):
        return type(argument)(*(_rebuilt(part, parameters) for part in argument))
    return (type(argument) if isinstance(argument, Value) else Int)(next(parameters))
