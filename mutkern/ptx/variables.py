"""Makes a kernel take its `__device__` variables as pointers, so that kernels and the host can share them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mutkern.ptx.extract import extract
from mutkern.ptx.names import rename_in_function
from mutkern.ptx.syntax import Module, PtxError, parse, parse_variable

_OFFSET_ADDRESS = re.compile(r"mov\.[bu]64 (%\w+), (%mutkern_variable\d+) ?\+ ?(\d+);")


def as_parameters(module: Module, entry: str, names: Sequence[str]) -> Module:
    """Appends a parameter to the kernel `entry` for each variable. `names` are those in the C++ source."""
    if not names:
        return module
    kernel = next(function for function in module.functions if function.name == entry and function.body)
    registers, parameters, loads = dict[str, str](), list[str](), list[str]()
    for i, name in enumerate(names):
        register, parameter = f"%mutkern_variable{i}", f"mutkern_address{i}"
        mangled = re.compile(rf"{name}|_Z(?!Z)\w*?{len(name)}{name}E?")
        symbols = [v.name for v in module.variables if v.space == "global" and mangled.fullmatch(v.name)]
        if len(symbols) > 1:
            raise PtxError(f"mutkern cannot tell apart the device variables that are named {name}")
        registers |= dict.fromkeys(symbols, register)
        parameters.append(f".param .u64 {parameter}")
        loads += [f".reg .b64 {register};", f"ld.param.u64 {register}, [{parameter}];"]
        loads.append(f"cvta.to.global.u64 {register}, {register};")
    body = rename_in_function(kernel, lambda symbol: registers.get(symbol, symbol)).body or ()
    opening, _, rest = kernel.head.partition(")")
    changed = replace(
        kernel,
        head=f"{opening}{', ' * bool(kernel.parameters)}{', '.join(parameters)}){rest}",
        parameters=(*kernel.parameters, *map(parse_variable, parameters)),
        body=(*loads, *(_OFFSET_ADDRESS.sub(r"add.u64 \1, \2, \3;", statement) for statement in body)),
    )
    module = replace(module, functions=tuple(changed if f is kernel else f for f in module.functions))
    without = replace(module, variables=tuple(v for v in module.variables if v.name not in registers))
    if len(parse(extract(module, entry)).variables) != len(parse(extract(without, entry)).variables):
        raise PtxError(
            "mutkern cannot follow a device variable into an initialiser or a call that is not inlined"
        )
    return without
