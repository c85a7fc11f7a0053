"""Vectors of floats as wide as the processor's registers, and memory to keep them in.

The network's kernels are traced on these types, so the same source serves AVX-512, AVX2 and NEON.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, codegen, config

from fastdet_kernels.cpu.codegen.tracing import (
    INT32,
    INT64,
    Int,
    Value,
    Whole,
    as_int,
    call,
    emit,
    repeated,
)


def _instruction_set() -> tuple[str | None, int, int]:
    """The name, floats in a register, and number of registers of what Numba compiles for."""
    chosen = config.CPU_FEATURES
    features = (codegen.get_host_cpu_features() if chosen is None else chosen).split(",")
    if "+avx512bw" in features:
        return "AVX-512", 16, 32
    if "+avx2" in features and "+fma" in features:
        return "AVX2", 8, 16
    is_arm = codegen.ll.get_process_triple().startswith(("aarch64", "arm64"))
    return "NEON" if is_arm else None, 4, 32


INSTRUCTION_SET, WIDTH, REGISTERS = _instruction_set()
_FLOAT = ir.FloatType()
_FLOATS, _BYTE, _INT16 = ir.VectorType(_FLOAT, WIDTH), ir.IntType(8), ir.IntType(16)
_INTS = ir.VectorType(INT32, WIDTH)
_PAIR_PRODUCTS = {"AVX-512": "llvm.x86.avx512.pmaddw.d.512", "AVX2": "llvm.x86.avx2.pmadd.wd"}
MULTIPLIES_INT16 = INSTRUCTION_SET in _PAIR_PRODUCTS

Number: TypeAlias = "Vector | float"


def whole_vectors(channels: Any) -> Any:
    """`channels` rounded up to a multiple of `WIDTH`, while tracing or not."""
    return (channels + (WIDTH - 1)) // WIDTH * WIDTH


def _operator(instruction: str) -> Callable[["Vector", Number], "Vector"]:
    def apply(left: "Vector", right: Number) -> "Vector":
        # With this flag, a multiplication and an addition become one instruction.
        operation = getattr(emit(), instruction)
        return Vector(operation(*_alike(left, right), flags=["contract"]))

    return apply


class Vector(Value):
    """`WIDTH` floats, or several such vectors side by side."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __truediv__ = _operator("fsub"), _operator("fdiv")

    @staticmethod
    def from_bits(bits: Int) -> "Vector":
        """The float that has these bits, in every element."""
        return Vector(repeated(emit().bitcast(emit().trunc(bits.llvm, INT32), _FLOAT), WIDTH))

    def times_plus(self, factor: Number, addend: "Vector") -> "Vector":
        """One instruction, even where the same product is needed again."""
        operands = _alike(self, factor, addend)
        return Vector(
            call(f"llvm.fmuladd.v{operands[0].type.count}f32", operands[0].type, *operands)
        )

    @staticmethod
    def from_integers(integers: Int) -> "Vector":
        return Vector(emit().sitofp(integers.llvm, _FLOATS))

    def pair_products(self, other: "Vector") -> Int:
        """Where each element's bits are two int16: the sum of its two products, as an int32.

        LLVM joins this and the addition after it into one instruction, on a processor with VNNI.
        """
        pairs = (emit().bitcast(x.llvm, ir.VectorType(_INT16, 2 * WIDTH)) for x in (self, other))
        return Int(call(_PAIR_PRODUCTS[str(INSTRUCTION_SET)], _INTS, *pairs))

    def at_least(self, limit: Number) -> "Vector":
        """NaN stays NaN, but a limit that is NaN is ignored."""
        return self._replaced_where("<", as_vector(limit))

    def at_most(self, limit: Number) -> "Vector":
        return self._replaced_where(">", as_vector(limit))

    def maximum(self, other: "Vector") -> "Vector":
        """NaN where either is NaN."""
        is_nan = emit().fcmp_unordered("uno", other.llvm, other.llvm)
        return Vector(emit().select(is_nan, other.llvm, self.at_least(other).llvm))

    def sqrt(self) -> "Vector":
        return Vector(call(f"llvm.sqrt.v{WIDTH}f32", _FLOATS, self.llvm))

    def as_exponent(self) -> "Vector":
        """The power of two whose exponent has each element's lowest 8 bits. The ninth must be 0."""
        bits = ir.VectorType(INT32, count := self.llvm.type.count)
        shifted = emit().shl(emit().bitcast(self.llvm, bits), bits([23] * count))
        return Vector(emit().bitcast(shifted, self.llvm.type))

    def total(self) -> "Vector":
        """The sum of the elements, in every element."""
        total = call(f"llvm.vector.reduce.fadd.v{WIDTH}f32", _FLOAT, _FLOAT(0), self.llvm)
        return Vector(repeated(total, WIDTH))

    def largest(self) -> "Vector":
        """The largest element, in every element."""
        largest = call(f"llvm.vector.reduce.fmax.v{WIDTH}f32", _FLOAT, self.llvm)
        return Vector(repeated(largest, WIDTH))

    def lanes_not_at_most(self, limit: "Vector") -> Int:
        """A bit for each element that is above its limit, or where either is NaN."""
        above = emit().fcmp_unordered(">", self.llvm, limit.llvm)
        return Int(emit().zext(emit().bitcast(above, ir.IntType(WIDTH)), INT64))

    def _replaced_where(self, comparison: str, other: "Vector") -> "Vector":
        own, limit = _alike(self, other)
        return Vector(emit().select(emit().fcmp_ordered(comparison, own, limit), limit, own))


def as_vector(number: Number) -> Vector:
    return number if isinstance(number, Vector) else Vector(_FLOATS([float(number)] * WIDTH))


def integer_zeros() -> Int:
    return Int(_INTS(None))


def totals(vectors: Sequence[Vector]) -> Vector:
    """The sum of each vector's elements, side by side. Their number is a power of 2 to `WIDTH`."""

    def neighbours_added(left: Vector, right: Vector) -> Vector:
        orders = (_INTS([*range(first, 2 * WIDTH, 2)]) for first in (0, 1))
        even, odd = (Vector(emit().shuffle_vector(left.llvm, right.llvm, x)) for x in orders)
        return even + odd

    for _ in range(WIDTH.bit_length() - 1):
        vectors = [*map(neighbours_added, vectors[::2], vectors[1::2] or vectors)]
    return vectors[0]


def _alike(*numbers: Number) -> list[Any]:
    """The numbers as LLVM vectors of one length. A shorter one is a constant, and is repeated."""
    values = [as_vector(number).llvm for number in numbers]
    longest = max((value.type for value in values), key=lambda kind: kind.count)
    return [x if x.type == longest else longest(x.constant[:1] * longest.count) for x in values]


class Floats(Value):
    """A pointer. `floats[i]` is the vector that starts `i` floats further on."""

    @staticmethod
    def at(address: Int) -> "Floats":
        return Floats(emit().inttoptr(address.llvm, _FLOAT.as_pointer()))

    @staticmethod
    def on_stack(count: int) -> "Floats":
        memory = cgutils.alloca_once(emit(), _FLOATS, count // WIDTH)
        return Floats(emit().bitcast(memory, _FLOAT.as_pointer()))

    @property
    def address(self) -> Int:
        return Int(emit().ptrtoint(self.llvm, INT64))

    def __add__(self, offset: Whole) -> "Floats":
        return Floats(emit().gep(self.llvm, [as_int(offset).llvm]))

    def __getitem__(self, offset: Whole) -> Vector:
        return Vector(emit().load((self + offset).pointer_to(_FLOATS), align=4))

    def __setitem__(self, offset: Whole, vector: Vector) -> None:
        emit().store(vector.llvm, (self + offset).pointer_to(vector.llvm.type), align=4)

    def vectors(self, offset: Whole, count: int) -> Vector:
        """Several vectors as one. Each operation on it is then emitted for all of them in turn."""
        kind = ir.VectorType(_FLOAT, count * WIDTH)
        return Vector(emit().load((self + offset).pointer_to(kind), align=4))

    def byte(self, offset: Int) -> Int:
        """The byte that is `offset` bytes further on."""
        return Int(emit().zext(emit().load(self._byte_at(offset)), INT64))

    def set_byte(self, offset: Int, value: Int) -> None:
        emit().store(emit().trunc(value.llvm, _BYTE), self._byte_at(offset))

    def _byte_at(self, offset: Int) -> Any:
        return emit().gep(self.pointer_to(_BYTE), [offset.llvm])

    def one(self, offset: Whole) -> Vector:
        """One float, in every element."""
        return Vector(repeated(emit().load((self + offset).llvm), WIDTH))

    def set_one(self, offset: Whole, vector: Vector) -> None:
        """Store only the vector's first element."""
        emit().store(emit().extract_element(vector.llvm, INT32(0)), (self + offset).llvm)

    def set_low_halves(self, offset: Whole, vector: Vector) -> None:
        """Store the lowest 16 bits of each element, in the room of half a vector."""
        halves = emit().trunc(emit().bitcast(vector.llvm, _INTS), ir.VectorType(_INT16, WIDTH))
        emit().store(halves, (self + offset).pointer_to(halves.type), align=4)

    def prefetch(self) -> None:
        """Start to fetch this line into the second-level cache. Any address is safe."""
        call("llvm.prefetch.p0", ir.VoidType(), self.llvm, INT32(0), INT32(2), INT32(1))

    def pointer_to(self, llvm_type: Any) -> Any:
        return emit().bitcast(self.llvm, llvm_type.as_pointer())
