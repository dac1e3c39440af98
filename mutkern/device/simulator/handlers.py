"""Compiles each form of an instruction (opcode and operand kinds) to machine code, once per process."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from llvmlite import binding, ir

import mutkern.device.simulator.instructions  # noqa: F401  (registers the definitions)
from mutkern.device.simulator.instruction import Instruction, OperandKind

InstructionForm = tuple[str, tuple[OperandKind, ...]]

_WORDS = ir.IntType(64).as_pointer()
# status = handler(the warp's registers, the row's operands, active lanes, the region table)
SIGNATURE = ir.FunctionType(ir.IntType(32), [ir.IntType(8).as_pointer(), _WORDS, ir.IntType(32), _WORDS])

_addresses: dict[InstructionForm, int] = {}


def addresses(forms: Iterable[InstructionForm]) -> dict[InstructionForm, int]:
    """Compiles the handlers that these forms still lack, and returns the addresses of all handlers."""
    module = ir.Module()
    names: dict[InstructionForm, str] = {}
    for form in forms:
        if form not in _addresses and form not in names:
            names[form] = f"mutkern_handler{len(_addresses) + len(names)}"
            Instruction(*form, ir.Function(module, SIGNATURE, names[form])).emit()
    if names:
        engine = _engine()
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        engine.add_module(parsed)
        engine.finalize_object()
        _addresses.update({form: engine.get_function_address(name) for form, name in names.items()})
    return _addresses


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
