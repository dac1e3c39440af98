"""Compiles each form of an instruction (opcode and operand kinds) to machine code, which is cached."""

import functools
from collections.abc import Iterable
from typing import Any

from llvmlite import binding, ir

import mutkern.device.simulator.instructions  # noqa: F401  (registers the definitions)
from mutkern import cache
from mutkern.device.simulator.instruction import Instruction, OperandKind

InstructionForm = tuple[str, tuple[OperandKind, ...]]

_WORDS = ir.IntType(64).as_pointer()
# status = handler(the warp's registers, the row's operands, active lanes, the region table)
SIGNATURE = ir.FunctionType(ir.IntType(32), [ir.IntType(8).as_pointer(), _WORDS, ir.IntType(32), _WORDS])

_addresses: dict[InstructionForm, int] = {}


def addresses(forms: Iterable[InstructionForm]) -> dict[InstructionForm, int]:
    """Loads the handlers that these forms still lack, and returns the addresses of all handlers."""
    names = {form: f"mutkern_{cache.digest(form)}" for form in forms if form not in _addresses}
    # Compile all before loading any, because an unsupported instruction raises.
    for code in [_object_code(form, name) for form, name in names.items()]:
        _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    if names:
        _engine().finalize_object()
        _addresses.update({form: _engine().get_function_address(name) for form, name in names.items()})
    return _addresses


def _object_code(form: InstructionForm, name: str) -> bytes:
    """Compiles one handler, or takes it from the cache. Each new worker would otherwise compile it again."""
    key = cache.digest(name, cache.code_version("device/simulator"), binding.llvm_version_info, _host())
    if (code := cache.get("handlers", key)) is None:
        module = ir.Module()
        Instruction(*form, ir.Function(module, SIGNATURE, name)).emit()
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        machine = _target_machine()
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        cache.put("handlers", key, code := machine.emit_object(parsed))
    return code


@functools.cache
def _host() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    cpu, features = _host()
    target = binding.Target.from_default_triple()
    return target.create_target_machine(cpu=cpu, features=features, opt=1, jit=True)


@functools.cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
