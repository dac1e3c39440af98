"""The ways in which real kernels spell one thing, each with the spelling that rules are written in.

A spelling must be correct wherever the written code is, since an edit may put it in that code's place.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

_POWERS_OF_TWO = [2**exponent for exponent in range(1, 11)]


@dataclass(frozen=True)
class Spelling:
    """Code that fits `written` may also be read as `read`. `when` and `like` are those of a rule."""

    written: str
    read: str
    when: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    like: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def _all(written: Iterable[str], read: str, **when: str) -> list[Spelling]:
    return [Spelling(code, read, {name: (fact,) for name, fact in when.items()}) for code in written]


def _calls(names: str, arguments: str, read: str, **when: str) -> Spelling:
    """A call of any of these functions. The names are globs."""
    facts = {name: (fact,) for name, fact in when.items()}
    return Spelling(f"$F({arguments})", read, facts, {"F": tuple(names.split())})


def _operators() -> Iterator[Spelling]:
    """What both languages share."""
    # Operands are exchanged only towards the order that rules use, so that a size is never read as an index.
    yield Spelling("$A * $B", "$B * $A", {"site": ("float",)})
    yield Spelling("$A * $B", "$B * $A", like={"A": ("*[sS]tride*", "*[sS]ize*", "*Dim*", "[A-Z]*")})
    yield Spelling("$A + $B", "$B + $A", {"site": ("int",)}, {"B": ("*[*]*",)})
    yield Spelling("$A + $B", "$B + $A", like={"A": ("1", "eps*", "EPS*", "*_eps", "1e-*")})
    yield Spelling("$A + $B", "$B + $A", {"B": ("float", "literal")})
    yield Spelling("$A > $B", "$B < $A", {"A": ("int",), "B": ("not literal",)})
    yield Spelling("$A < $B", "$B > $A", {"A": ("float",)})
    yield Spelling("$A == $B", "$B == $A", {"A": ("literal",)})
    for sign in "+-*":
        yield Spelling(f"$X = $X {sign} $Y", f"$X {sign}= $Y")
    for sign in "+*":
        yield Spelling(f"$X = $Y {sign} $X", f"$X {sign}= $Y")


def _ceilings(divide: str, read: str) -> Iterator[Spelling]:
    written = ("($N + $T - 1) / $T", "($N + ($T - 1)) / $T", "($N - 1 + $T) / $T", "($T + $N - 1) / $T")
    yield from _all((code.replace("/", divide) for code in (*written, "($N - 1) / $T + 1")), read)
    for size in _POWERS_OF_TWO:
        yield Spelling(f"($N + {size - 1}) {divide} {size}", read.replace("$T", str(size)))
    names = "*cdiv *ceil_div *ceildiv *CEIL_DIV *CeilDiv *ceilDiv *div_up *divUp *DivUp *DIVUP *div_ceil"
    yield _calls(names, "$N, $T", read)


def _cuda() -> Iterator[Spelling]:
    yield from _operators()
    yield from _ceilings("/", "($N + $T - 1) / $T")
    yield from _all(["$I++", "$I += 1"], "++$I", site="loop-header")
    yield Spelling("$I <<= 1", "$I *= 2")
    yield Spelling("$I >= 1", "$I > 0", {"I": ("int",)})
    for bits, size in enumerate(_POWERS_OF_TWO, 1):  # these are used on numbers that are not negative
        yield Spelling(f"$I & {size - 1}", f"$I % {size}", like={"I": ("*Idx*", "*id*", "*lane*")})
        yield Spelling(f"$I >> {bits}", f"$I / {size}", like={"I": ("*Idx*", "*id*", "*lane*")})
    yield Spelling("if ($C) { $S; }", "if ($C) $S;")
    yield Spelling("if constexpr ($C) $S;", "if ($C) $S;")
    yield Spelling("for ($T $I = $A; $C; $U) { $S; }", "for ($T $I = $A; $C; $U) $S;")
    # A rule edits the type or the value of a declaration in place, so the `const` is never written.
    yield from _all(["$T $X = $V;", "$T const $X = $V;"], "const $T $X = $V;", X="name")
    yield Spelling("static_cast<$T>($X)", "($T)$X")
    for name in ("float", "double", "long long"):
        spelled = {"long long": "int64_t uint64_t size_t long ptrdiff_t"}.get(name, name)
        yield _calls(spelled, "$X", f"({name})$X")
    yield Spelling(
        "($T)$X", "(long long)$X", like={"T": ("int64_t", "uint64_t", "size_t", "long", "ptrdiff_t")}
    )
    for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "rint", "round"):
        yield _calls(f"{name} *::{name} *::{name}f __{name}f *::ptx_{name}", "$X", f"{name}f($X)")
    yield _calls("__frsqrt_rn", "$X", "rsqrtf($X)")
    yield Spelling("1.0f / sqrtf($X)", "rsqrtf($X)")
    yield _calls("fabs abs *::abs *::fabs", "$X", "fabsf($X)", X="float")
    for name in ("min", "max"):
        yield _calls(f"*::{name} *::{name}<*> {name.upper()}", "$A, $B", f"{name}($A, $B)", A="not float")
        yield _calls(f"{name} f{name} *::{name} *::f{name}*", "$A, $B", f"f{name}f($A, $B)", A="float")
        yield Spelling(f"{name}($A, $B)", f"{name}($B, $A)")
        yield Spelling(f"f{name}f($A, $B)", f"f{name}f($B, $A)")
    yield from _all(["$A < $B ? $A : $B", "$A > $B ? $B : $A"], "min($A, $B)", A="int")
    yield from _all(["$A > $B ? $A : $B", "$A < $B ? $B : $A"], "max($A, $B)", A="int")
    yield Spelling("$A >= $B ? $X : $Y", "$A < $B ? $Y : $X", {"A": ("int",), "Y": ("not literal",)})
    yield _calls("fmaf fma __fmaf_rn", "$A, $B, $C", "$A * $B + $C")
    yield _calls("__fdividef __fdiv_rn", "$A, $B", "$A / $B")
    yield _calls("__float2half_rn", "$X", "__float2half($X)")
    yield _calls("__float2bfloat16_rn", "$X", "__float2bfloat16($X)")
    infinite = (
        "*FLT_MAX",
        "*CUDART_INF_F",
        "HUGE_VALF",
        "*::infinity()",
        "*::inf",
        "*numeric_limits<*>::max()",
    )
    yield Spelling("-$X", "-INFINITY", like={"X": infinite})
    yield _calls("*numeric_limits<*>::lowest", "", "-INFINITY")
    yield Spelling("$C ? $X : 0", "$C ? $X : 0.0f", {"X": ("float",)})
    yield Spelling("$C ? $X : $T(0)", "$C ? $X : 0.0f", {"X": ("float",)})
    yield from (Spelling(f"1 {sign} $X", f"1.0f {sign} $X", {"X": ("float",)}) for sign in "+-")
    yield _calls("__ldg __ldcs __ldcg __ldca", "$P + $I", "$P[$I]")
    yield _calls("__ldg __ldcs __ldcg __ldca", "&$P[$I]", "$P[$I]")
    yield Spelling("*($P + $I)", "$P[$I]")
    yield Spelling("$F($P + $I, $V);", "$P[$I] = $V;", like={"F": ("__stcs", "__stcg", "__stwt")})
    yield _calls("*block.sync *block().sync cta.sync tb.sync", "", "__syncthreads()")
    yield Spelling("$F($G)", "__syncthreads()", like={"F": ("*::sync",), "G": ("*block", "*block()", "cta")})


def _triton() -> Iterator[Spelling]:
    yield from _operators()
    yield from _ceilings("//", "tl.cdiv($N, $T)")
    for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid", "abs"):
        yield _calls(f"{name} *.{name} *fast_{name}f", "$X", f"tl.{name}($X)")
    for name in ("tanh", "log1p", "expm1", "rint"):
        yield _calls(name, "$X", f"libdevice.{name}($X)")
    yield from _all(["1 / tl.sqrt($X)", "1.0 / tl.sqrt($X)"], "tl.rsqrt($X)")
    for one in ("1", "1.0"):
        yield Spelling(f"{one} / ({one} + tl.exp(-$X))", "tl.sigmoid($X)")
    for name in ("min", "max"):
        yield _calls(f"{name} *math.{name} *device.{name}", "$A, $B", f"tl.{name}imum($A, $B)")
        yield Spelling(f"tl.{name}imum($A, $B)", f"tl.{name}imum($B, $A)")
    yield Spelling("tl.fma($A, $B, $C)", "$A * $B + $C")
    yield from _all(
        ["tl.cast($X, $T)", "$X.cast($T)", "$X.to(dtype=$T)", "tl.cast($X, dtype=$T)"], "$X.to($T)"
    )
    yield from _all(["$X.T", "$X.trans()", "tl.trans($X, 1, 0)"], "tl.trans($X)")
    yield Spelling("tl.expand_dims($X, 1)", "$X[:, None]")
    yield from (Spelling(f"tl.{name}(axis=$A)", f"tl.{name}($A)") for name in ("program_id", "num_programs"))
    reductions = ("sum", "max", "min", "cumsum")
    yield Spelling("$X.$F($$A)", "tl.$F($X, $$A)", {"X": ("float",)}, {"F": reductions})
    yield Spelling("tl.$F($X, $A)", "tl.$F($X, axis=$A)", like={"F": reductions})
    yield _calls("tl.range tl.static_range", "$$A", "range($$A)")
    yield from _all(["range(0, $N)", "range(0, $N, 1)"], "range($N)")
    yield Spelling("range($A, $B)", "range($A, $B, 1)", {"A": ("not literal",)})
    hints = ("eviction_policy", "cache_modifier", "num_stages", "loop_unroll_factor", "scope")
    yield Spelling("$F($$A, $K=$_, $$B)", "$F($$A, $$B)", like={"F": ("tl.*", "range"), "K": hints})
    yield Spelling("tl.load($P, $M)", "tl.load($P, mask=$M)")
    loads = ["tl.load($P, $M, $O)", "tl.load($P, $M, other=$O)", "tl.load($P, other=$O, mask=$M)"]
    yield from _all(loads, "tl.load($P, mask=$M, other=$O)")
    yield Spelling("tl.$F($P, $V, $M)", "tl.$F($P, $V, mask=$M)", like={"F": ("store", "atomic_add")})
    yield Spelling("tl.store($P, value=$V, $$A)", "tl.store($P, $V, $$A)")
    yield Spelling("tl.dot($A, $B, acc=$C, $$D)", "tl.dot($A, $B, $C, $$D)")
    yield Spelling("tl.dot($$A, allow_tf32=False, $$B)", 'tl.dot($$A, input_precision="ieee", $$B)')
    yield Spelling("'ieee'", '"ieee"')
    yield from _all(["float('-inf')", "-float('inf')", "-math.inf", "-torch.inf"], 'float("-inf")')
    for number in (0, 1):
        yield Spelling(
            f"tl.load($$A, other={number})", f"tl.load($$A, other={number}.0)", {"site": ("float",)}
        )
    yield Spelling("tl.where($M, $X, 0)", "tl.where($M, $X, 0.0)", {"X": ("float",)})
    yield Spelling("tl.where($M, 0, $X)", "tl.where($M, 0.0, $X)", {"X": ("float",)})
    yield Spelling("tl.maximum($X, 0)", "tl.maximum($X, 0.0)", {"X": ("float",)})
    yield Spelling("1 - $X", "1.0 - $X", {"X": ("float",)})
    yield Spelling("tl.where($A <= $B, $X, $Y)", "tl.where($A > $B, $Y, $X)")
    yield Spelling("tl.where($A != $B, $X, $Y)", "tl.where($A == $B, $Y, $X)")
    yield Spelling("$A and $B", "$A & $B", {"A": ("comparison",), "B": ("comparison",)})
    yield Spelling("$A or $B", "$A | $B", {"A": ("comparison",), "B": ("comparison",)})


def _python() -> Iterator[Spelling]:
    yield Spelling("$A * $B", "$B * $A", like={"A": ("math.*",)})
    yield from _ceilings("//", "triton.cdiv($N, $T)")
    yield from _all(["math.ceil($N / $T)", "-(-$N // $T)"], "triton.cdiv($N, $T)")
    yield _calls("*next_power_of_2", "$N", "triton.next_power_of_2($N)")
    yield from _all(
        ["1 / math.sqrt($N)", "1.0 / math.sqrt($N)", "1 / $N ** 0.5", "1.0 / $N ** 0.5"], "$N ** -0.5"
    )
    yield Spelling("$X.size($I)", "$X.shape[$I]")
    yield Spelling("$X.size()", "$X.shape")
    yield from _all(["$X.to(dtype=$T)", "$X.type($T)"], "$X.to($T)")
    for method, dtype in {"float": "float32", "double": "float64", "int": "int32", "long": "int64"}.items():
        yield Spelling(f"$X.{method}()", f"$X.to(torch.{dtype})")
    yield Spelling("$X.type_as($Y)", "$X.to($Y.dtype)")


def _cpp() -> Iterator[Spelling]:
    yield from _ceilings("/", "($N + $T - 1) / $T")
    yield _calls(
        "*ceil_div<*> *DIV_UP *divup *DivideUp *divide_up *div_round_up", "$N, $T", "($N + $T - 1) / $T"
    )


SPELLINGS = {"cuda": _cuda, "triton": _triton, "python": _python, "cpp": _cpp}
