"""The compiled form of a kernel, which both compilers produce."""

from dataclasses import dataclass, field

Dim3 = tuple[int, int, int]


class CompileError(Exception):
    """The source does not compile. The message is the compiler's first error."""


@dataclass(frozen=True)
class Attributes:
    """The attributes of a launch that came with sm_90."""

    cluster: Dim3 | None = None  # in blocks. Without it, the kernel's own directive counts
    dependent: bool = False  # it may start before the kernel ahead of it in its stream has ended


NO_ATTRIBUTES = Attributes()


@dataclass(frozen=True)
class Parameter:
    """A kernel parameter's type. For a pointer, `kind` and `size` describe what it points to."""

    kind: str  # float, bfloat, int, uint, bool, void, or other for a struct or vector type
    size: int
    pointer: bool = False
    position: int = field(default=0, compare=False)  # in the source, for Triton, which drops constants

    def __str__(self) -> str:
        name = self.kind if self.kind in ("bool", "void") else f"{self.kind}{8 * self.size}"
        name = f"{self.size}-byte struct" if self.kind == "other" else name
        return f"pointer to {name}" if self.pointer else name


@dataclass(frozen=True)
class Kernel:
    """One compiled kernel and the types of its parameters."""

    name: str
    ptx: str  # a module with this kernel alone
    parameters: tuple[Parameter, ...]
