"""The host side of the GPU back end, on a mock CUDA driver. These tests need no GPU."""

import contextlib
import gc
import math
import struct
from dataclasses import replace

import pytest
import torch
from cuda.bindings import driver as cu
from mock_cuda import GRANULARITY, PRIMARY, CudaError, MockDriver

from mutkern import MutkernError, device
from mutkern.compile.kernel import Kernel, Parameter
from mutkern.device import Target, choose, free_memory, why_no_gpu
from mutkern.device.arguments import bind
from mutkern.device.base import (
    GUARD_BYTES,
    DeviceError,
    KernelCrash,
    KernelHang,
    RunOptions,
    StepLimitReached,
    Trace,
    cannot_judge,
)
from mutkern.device.gpu import memory, watchdog
from mutkern.device.gpu.driver import NoGpu, create_context, has_started
from mutkern.device.gpu.machine import Gpu
from mutkern.errors import Halted
from mutkern.ptx.addresses import WINDOW_BYTES, WINDOWS

PTX = """
.version 9.9
.target sm_90
.address_size 64
.visible .entry scale(.param .u64 x, .param .u64 y, .param .f32 factor, .param .u32 n) {
  .reg .b64 %rd<2>;
  ld.param.u64 %rd1, [y];
  st.global.u32 [%rd1], 0;
}
"""
FLOATS = Parameter("float", 4, pointer=True)
SCALE = Kernel("scale", PTX, (FLOATS, FLOATS, Parameter("float", 4), Parameter("int", 4)))
X = [1.0, 2.0, 3.0, 4.0]
DOUBLED = [2.0, 4.0, 6.0, 8.0]
GUARD_FLOATS = GUARD_BYTES // 4
# What the instrumented PTX reports in place of a step count.
BAD_ADDRESS, TRAP = 2**64 - 1, 2**64 - 2
NOTHING_LEGAL = 2**64 - 1


def scale(launch):
    factor, n = struct.unpack("<fi", launch.arguments[2] + launch.arguments[3])
    launch.floats(1, n)[:] = factor * launch.floats(0, n)


def has_address_checks(ptx):
    return "%mk_arena" in ptx


@pytest.fixture
def driver(monkeypatch, tmp_path):
    driver = MockDriver()
    driver.kernel = scale
    driver.install(monkeypatch)
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path))  # the mock's cubins must not reach a shared cache
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(watchdog, "time", driver)
    memory._pinned_chunk.cache_clear()
    yield driver
    memory._pinned_chunk.cache_clear()


@pytest.fixture
def gpu(driver):
    yield (gpu := Gpu())
    gpu._broken = True  # so that a module that is collected later is not handed to the real driver


class GpuTensor(torch.Tensor):
    is_cuda = True


@pytest.fixture
def run(gpu):
    """Doubles X on the mock GPU, and returns the output and the trace. Keywords change the launch."""
    loaded = gpu.load(SCALE)

    def run(options=None, x=None, y=None, trace=None, on_gpu=False, **changes):
        x = torch.tensor(X) if x is None else x
        y = torch.zeros(len(x)) if y is None else y
        launch = replace(bind(SCALE, (1, 1, 1), (64, 1, 1), 0, [x, y, 2.0, len(x)]), **changes)
        if on_gpu:
            launch = replace(launch, buffers=[buffer.as_subclass(GpuTensor) for buffer in launch.buffers])
        loaded(launch, options or RunOptions(), trace := trace or Trace())
        return y.tolist(), trace

    return run


# Choosing and opening a GPU


def test_a_gpu_is_identified_without_creating_a_context(driver):
    driver.version = 13020
    assert choose("auto") == choose("cuda") == Target("cuda", 90, "Mock H100", "13.2")
    assert why_no_gpu() is None and not Gpu().is_broken()
    assert driver.retained == {}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda d: setattr(d, "version", 12010), "supports CUDA 12.1, and 12.2 is needed"),
        (lambda d: setattr(d, "version", 12080), "supports CUDA 12.8, but cuda-bindings is for CUDA 13"),
        (
            lambda d: d.attributes.update(COMPUTE_CAPABILITY_MAJOR=7),
            "Mock H100 is sm_70, and sm_80 is needed",
        ),
        (lambda d: d.errors.update(cuInit="NO_DEVICE"), "the driver reports CUDA_ERROR_NO_DEVICE"),
        (lambda d: setattr(d, "cuInit", None), "the NVIDIA driver is not installed"),
    ],
)
def test_an_unusable_gpu_is_explained_and_auto_takes_the_simulator(driver, change, reason):
    change(driver)
    assert reason in why_no_gpu()
    assert choose("auto").device == "cpu"
    with pytest.raises(MutkernError, match=f"no usable GPU: .*{reason}"):
        choose("cuda")


def test_choosing_the_simulator_does_not_start_cuda(driver):
    assert free_memory(choose("cpu")) == {}
    assert driver.calls == []


@pytest.mark.parametrize(("error", "raised"), [("NO_DEVICE", Halted), ("SYSTEM_NOT_READY", NoGpu)])
def test_only_a_gpu_that_has_gone_stops_the_audit(driver, error, raised):
    driver.errors["cuInit"] = error
    with pytest.raises(raised, match=error):
        device.open_device.__wrapped__(Target("cuda", 90, ""))


def test_whether_cuda_has_started_is_found_without_starting_it(driver):
    assert has_started()
    driver.errors["cuDeviceGetCount"] = "NOT_INITIALIZED"
    assert not has_started()
    assert "cuInit" not in driver.calls


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, {"0": 10, "3": 40}), ("GPU-a, 5,6, 2", {"GPU-a": 10, "2": 40})]
)
def test_free_memory_leaves_out_other_models_and_full_gpus(driver, monkeypatch, visible, expected):
    driver.names = ["Mock H100", "Mock A100", "Mock H100", "Mock H100"]
    driver.free_bytes = {0: 10, 1: 20, 3: 40}
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert free_memory(choose("cuda")) == expected
    assert driver.retained == {0: 0, 3: 0} and driver.contexts == []


# Arguments and memory


def test_a_launch_passes_its_shape_and_arguments_and_copies_the_result_back(driver, run):
    assert run(grid=(5, 6, 7), block=(8, 4, 2))[0] == DOUBLED
    (launch,) = driver.launches
    assert (launch.grid, launch.block, launch.stream) == ((5, 6, 7), (8, 4, 2), 0)
    assert launch.arguments[2:] == [struct.pack("<f", 2.0), struct.pack("<i", 4)]
    assert driver.contexts == [(PRIMARY, 0)]


def test_views_of_one_tensor_share_a_copy_and_keep_their_offsets(driver, run):
    both = torch.tensor([9.0, *X, 0, 0, 0, 0, 9])
    run(x=both[1:5], y=both[5:9])
    assert both.tolist() == [9, *X, *DOUBLED, 9]
    assert driver.launches[0].pointer(1) - driver.launches[0].pointer(0) == 16


def test_a_copy_is_as_misaligned_as_its_tensor(driver, run):
    aligned = torch.tensor([0.0, *X])
    assert run(x=torch.from_numpy(aligned.numpy()[1:]))[0] == DOUBLED
    assert [driver.launches[0].pointer(i) % 16 for i in (0, 1)] == [4, 0]


def test_an_empty_tensor_is_not_copied(driver, run):
    assert run(x=torch.zeros(0))[0] == []
    assert len(driver.launches) == 1 and not {"cuMemcpyAsync", "cuMemcpy"} & set(driver.calls)


def test_memory_is_mapped_again_only_when_its_size_changes_and_is_not_leaked(driver, run):
    run()
    run(x=torch.ones(1000))
    assert driver.calls.count("cuMemCreate") == 2
    assert run(x=torch.ones(GRANULARITY // 4))[0] == [2.0] * (GRANULARITY // 4)
    assert driver.allocated_bytes == 4 * GRANULARITY
    assert run()[0] == DOUBLED
    assert driver.allocated_bytes == 2 * GRANULARITY


def test_the_address_checks_are_told_exactly_where_each_mapping_starts(driver, run):
    run(y=torch.zeros(GRANULARITY // 4))
    launch = driver.launches[0]
    x, y, *unused, outside = launch.control.lowest
    assert (launch.pointer(0), launch.pointer(1)) == (x + GUARD_BYTES, y + GUARD_BYTES)
    ends = [launch.control.arena + WINDOW_BYTES * (1 + window) for window in range(WINDOWS)]
    assert [x, y, *unused] == [ends[0] - GRANULARITY, ends[1] - 2 * GRANULARITY, *ends[2:]]
    assert outside == NOTHING_LEGAL


@pytest.mark.parametrize("is_pointer", [False, True])
def test_only_a_kernel_that_is_given_pointers_may_use_other_memory(driver, run, is_pointer):
    def dereference(launch):
        if launch.control.lowest[-1] == NOTHING_LEGAL:
            launch.report(BAD_ADDRESS)

    driver.kernel, driver.other_memory = dereference, {2**46} if is_pointer else set()
    with contextlib.nullcontext() if is_pointer else pytest.raises(KernelCrash, match="illegal"):
        for _ in range(2):
            run(x=torch.tensor([0, 2**46]).view(torch.float32), may_race=True)
    assert [has_address_checks(launch.module.ptx) for launch in driver.launches] == [True] * (
        1 + 2 * is_pointer
    )


def test_each_of_many_tensors_has_an_unmapped_window_after_it(driver, gpu):
    gpu._activate()
    arena = memory.Arena()
    for slot in (slots := arena.slots(WINDOWS + 1)):
        slot.allocate(torch.zeros(1, dtype=torch.uint8))
    windows = [(slot.address - arena.start) // WINDOW_BYTES for slot in slots]
    assert windows[: WINDOWS - 1] == list(range(WINDOWS - 1))
    assert min(windows[WINDOWS - 1 :]) >= WINDOWS and len(set(windows)) == len(slots)
    assert arena.slots(2) == slots[:2]


def test_a_tensor_that_would_fill_its_window_is_refused(driver, gpu):
    gpu._activate()
    with pytest.raises(DeviceError, match="230 GiB is too large"):
        memory.Arena().slots(1)[0].allocate(torch.zeros(1, dtype=torch.uint8).expand(230 * 2**30))


def test_running_out_of_memory_is_not_blamed_on_the_kernel(driver, gpu, run):
    driver.free_bytes[0] = GRANULARITY
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY") as raised:
        run()
    assert cannot_judge(raised.value) and gpu.is_broken() and not driver.launches


# Guard bands


@pytest.mark.parametrize(
    ("options", "byte"),
    [(RunOptions(), 0), (RunOptions(sanitize=True), 0xFF), (RunOptions(sanitize=True, poison=0x7B), 0x7B)],
)
def test_guard_bands_hold_the_fill_and_nothing_of_an_earlier_launch(driver, run, options, byte):
    run(x=torch.ones(1000))
    run(options)
    launch = driver.launches[1]
    for start in (launch.pointer(0) - GUARD_BYTES, launch.pointer(0) + 4 * len(X)):
        assert (driver.memory(start, GUARD_BYTES) == byte).all()
    assert launch.control.fill == int.from_bytes([byte] * 4)


@pytest.mark.parametrize("argument", [0, 1])
@pytest.mark.parametrize("offset", [-GUARD_FLOATS, -1, len(X), GRANULARITY // 4 - GUARD_FLOATS - 1])
def test_a_write_into_a_guard_band_is_seen_only_when_sanitizing(driver, run, argument, offset):
    driver.kernel = lambda launch: launch.floats(argument, 1, offset).fill(1.0)
    assert not run()[1].stray_write
    assert run(RunOptions(sanitize=True))[1].stray_write


def test_the_whole_of_a_guard_band_that_is_longer_than_one_chunk_is_compared(driver, run):
    x = torch.ones(GRANULARITY // 4 - 2 * GUARD_FLOATS + 1)
    assert not run(RunOptions(sanitize=True), x)[1].stray_write
    driver.kernel = lambda launch: launch.floats(1, 1, GRANULARITY // 2 - GUARD_FLOATS - 1).fill(1.0)
    assert run(RunOptions(sanitize=True), x)[1].stray_write


def test_a_trace_keeps_the_worst_of_all_launches_in_a_call(driver, run):
    trace, options = Trace(), RunOptions(sanitize=True)
    driver.kernel = lambda launch: (launch.report(70), launch.floats(1, 1, -1).fill(1.0))
    run(options, trace=trace)
    driver.kernel = lambda launch: launch.report(30)
    assert run(options)[1] == Trace(steps=30)
    assert run(options, trace=trace)[1] == Trace(steps=70, stray_write=True)


# Crashes and hangs


@pytest.mark.parametrize(
    ("steps", "stopped", "failure", "message"),
    [
        (1001, True, StepLimitReached, "1000 steps"),
        (BAD_ADDRESS, False, KernelCrash, "scale: illegal or misaligned address"),
        (BAD_ADDRESS, True, KernelCrash, "scale: illegal or misaligned address"),
        (TRAP, True, KernelCrash, "scale: trap"),
    ],
)
def test_what_the_instrumentation_catches_leaves_the_gpu_usable(
    driver, gpu, run, steps, stopped, failure, message
):
    driver.kernel = lambda launch: (scale(launch), launch.report(steps, stopped))
    with pytest.raises(failure, match=message):
        run(RunOptions(step_limit=1000), y=(y := torch.zeros(4)))
    assert driver.launches[0].control.limit == 1000
    assert not y.any() and not gpu.is_broken()
    driver.kernel = scale
    assert run() == (DOUBLED, Trace())


@pytest.mark.parametrize("offset", [-GUARD_FLOATS - 1, GRANULARITY // 4 - GUARD_FLOATS, 2**31, -(2**31)])
def test_an_access_beyond_the_guard_bands_is_a_crash_that_loses_the_context(driver, gpu, run, offset):
    driver.kernel = lambda launch: launch.floats(1, 1, offset).fill(1.0)
    with pytest.raises(KernelCrash, match="scale: CUDA_ERROR_ILLEGAL_ADDRESS") as raised:
        run()
    assert not cannot_judge(raised.value) and gpu.is_broken()
    with pytest.raises(KernelCrash, match="an earlier kernel"):
        run()
    assert len(driver.launches) == 1


@pytest.mark.parametrize(
    ("error", "is_crash"),
    [
        *((name, True) for name in ("MISALIGNED_ADDRESS", "ILLEGAL_INSTRUCTION", "LAUNCH_FAILED", "ASSERT")),
        *(
            (name, False)
            for name in ("UNKNOWN", "ECC_UNCORRECTABLE", "LAUNCH_TIMEOUT", "CONTEXT_IS_DESTROYED")
        ),
    ],
)
def test_only_errors_that_a_kernel_can_cause_count_against_it(driver, gpu, run, error, is_crash):
    def fail(launch):
        raise CudaError(error)

    driver.kernel = fail
    with pytest.raises(KernelCrash if is_crash else DeviceError, match=error) as raised:
        run()
    assert cannot_judge(raised.value) != is_crash and gpu.is_broken()


def test_a_crash_in_the_checkers_own_kernel_is_found_before_the_next_mutant(driver, monkeypatch):
    monkeypatch.setattr(device, "_opened", [])
    device.open_device.__wrapped__(choose("cuda"))
    cu.cuDevicePrimaryCtxRetain(0)  # as torch does
    assert not device.any_broken()
    driver.gpu_exception = "ILLEGAL_ADDRESS"
    assert device.any_broken()


@pytest.mark.parametrize(("blocks", "seconds"), [(1, 8), (4, 8), (5, 10), (40, 26)])
def test_the_watchdog_waits_longer_for_more_waves_of_blocks(driver, gpu, run, blocks, seconds):
    driver.kernel_seconds = math.inf
    with pytest.raises(KernelHang, match="deadlock") as raised:
        run(RunOptions(step_limit=10**7), grid=(blocks, 1, 1))
    assert not isinstance(raised.value, StepLimitReached)
    assert seconds <= driver.now < seconds + 0.1 and gpu.is_broken()


@pytest.mark.parametrize(("seconds", "probes"), [(0.5, 0), (5, 1)])
def test_a_slow_kernel_is_waited_for_and_the_second_context_is_destroyed(driver, gpu, run, seconds, probes):
    driver.kernel_seconds = seconds
    assert run(RunOptions(step_limit=1))[0] == DOUBLED
    assert driver.calls.count("cuCtxCreate") == probes
    assert (driver.probe_contexts, driver.contexts) == (set(), [(PRIMARY, 0)]) and not gpu.is_broken()


def test_no_memory_for_the_second_context_is_not_a_deadlock(driver, run):
    driver.kernel_seconds, driver.errors["cuCtxCreate"] = 5, "OUT_OF_MEMORY"
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        run()


@pytest.mark.parametrize(("seconds", "left_loaded"), [(0, 0), (math.inf, 1)])
def test_a_module_is_unloaded_unless_its_kernel_is_deadlocked(driver, gpu, seconds, left_loaded):
    driver.kernel, driver.kernel_seconds = lambda launch: None, seconds
    launch = bind(SCALE, (1, 1, 1), (1, 1, 1), 0, [None, None, 0.0, 0])
    try:
        gpu.load(SCALE)(launch, RunOptions(step_limit=1), Trace())
    except KernelHang:
        assert left_loaded
    gc.collect()
    assert len(driver.modules) == left_loaded == 1 - driver.calls.count("cuModuleUnload")


# Assembling


def test_a_kernel_is_assembled_once_for_the_ptx_version_of_the_driver(driver, gpu, run):
    run()
    run(RunOptions(sanitize=True, schedule="reverse"))
    launch = bind(SCALE, (1, 1, 1), (1, 1, 1), 0, [torch.ones(1), torch.ones(1), 1.0, 1])
    gpu.load(SCALE)(launch, RunOptions(), Trace())
    (ptx,) = driver.assembled
    assert ptx.startswith(".version 9.0\n") and has_address_checks(ptx)
    assert driver.calls.count("cuModuleLoadData") == 2 and driver.linkers == []


@pytest.mark.parametrize(
    ("version", "ptx"), [(12020, "8.2"), (12050, "8.5"), (12060, "8.5"), (12080, "8.7"), (12090, "8.8")]
)
def test_a_driver_for_cuda_12_gets_its_own_ptx_version_and_calls(driver, monkeypatch, request, version, ptx):
    driver.version = version
    monkeypatch.setattr(cu, "CUDA_VERSION", 12090)
    assert request.getfixturevalue("run")()[0] == DOUBLED
    assert driver.assembled[0].startswith(f".version {ptx}\n")
    assert create_context() in driver.probe_contexts


def test_a_race_runs_unchecked_after_a_dry_run_whose_results_are_dropped(driver, run):
    driver.kernel = lambda launch: launch.floats(1, 4).__iadd__(1 + 9 * has_address_checks(launch.module.ptx))
    assert run(may_race=True)[0] == [1.0] * 4
    assert [has_address_checks(launch.module.ptx) for launch in driver.launches] == [True, False]


@pytest.mark.parametrize(
    "why", [{"may_race": True}, {"other_stream": 7, "on_gpu": True}, {"other_stream": 7}]
)
def test_no_kernel_runs_unchecked_after_a_bad_access(driver, gpu, run, why):
    driver.kernel = lambda launch: launch.report(BAD_ADDRESS)
    with pytest.raises(KernelCrash, match="illegal or misaligned"):
        run(**why)
    assert [has_address_checks(launch.module.ptx) for launch in driver.launches] == [True]


def test_checks_that_need_too_many_registers_are_assembled_with_fewer(driver, run):
    driver.max_threads = lambda ptx: 512 if has_address_checks(ptx) and "64 registers" not in ptx else 1024
    assert run(block=(1024, 1, 1))[0] == DOUBLED
    assert has_address_checks(driver.launches[0].module.ptx)


def test_checks_that_do_not_assemble_are_left_out(driver, run):
    driver.assembler_log = lambda ptx: "ptxas error" * has_address_checks(ptx)
    assert run()[0] == DOUBLED
    assert not has_address_checks(driver.launches[0].module.ptx)


@pytest.mark.parametrize(
    ("log", "failure"),
    [("ptxas error: uses too much shared data", KernelCrash), ("ptxas fatal: internal", DeviceError)],
)
def test_an_assembler_error_is_a_crash_only_for_too_much_shared_memory(driver, gpu, run, log, failure):
    driver.assembler_log = lambda ptx: f"{log}\nmore"
    with pytest.raises(failure, match=f"{log}$"):
        run()
    assert driver.linkers == [] and not gpu.is_broken()


@pytest.mark.parametrize(
    ("static", "dynamic", "given"),
    [(0, 0, 0), (0, 1, 128), (100, 0, 28), (100, 29, 156), (128, 65408, 65408)],
)
def test_shared_memory_is_rounded_up_to_what_the_gpu_allocates(driver, run, static, dynamic, given):
    driver.static_shared = static
    run(shared=dynamic)
    assert driver.launches[0].shared == given


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"shared": 2**16 + 1}, "exceed the limit of 65536"), ({"block": (128, 1, 1)}, "OUT_OF_RESOURCES")],
)
def test_a_launch_that_cuda_refuses_is_a_crash_that_keeps_the_context(driver, gpu, run, changes, message):
    driver.max_threads = lambda ptx: 64
    with pytest.raises(KernelCrash, match=message):
        run(**changes)
    assert not gpu.is_broken() and run()[0] == DOUBLED


# Schedules and streams


def test_each_schedule_delays_the_warps_in_its_order(driver, run):
    def delays(schedule, warps, seed=0):
        run(RunOptions(schedule=schedule, seed=seed), block=(32 * warps - 1, 1, 1))
        return driver.launches[-1].control.delays

    assert delays("forward", 3) == [0, 120_000, 240_000, *[0] * 29]
    assert delays("reverse", 3) == [240_000, 120_000, *[0] * 30]
    assert delays("ordinary", 3) == [0] * 32
    forward, shuffled = delays("forward", 32), delays("shuffled", 32, seed=1)
    assert len(set(forward)) == 32 and max(forward) <= 1_000_000  # the limit of nanosleep
    assert sorted(shuffled) == forward != shuffled
    assert delays("shuffled", 32, seed=1) == shuffled != delays("shuffled", 32, seed=2)


def test_gpu_tensors_are_copied_only_after_torch_has_finished_with_them(driver, run):
    run()
    assert "cuCtxSynchronize" not in driver.calls
    driver.calls.clear()
    assert run(on_gpu=True)[0] == DOUBLED
    assert driver.calls.index("cuCtxSynchronize") < driver.calls.index("cuMemcpyAsync")


def test_on_another_stream_a_kernel_gets_the_callers_gpu_tensors_and_is_not_waited_for(driver, run):
    driver.kernel = lambda launch: None
    run(RunOptions(step_limit=99), x := torch.ones(4), y := torch.ones(4), on_gpu=True, other_stream=7)
    dry_run, launch = driver.launches
    assert dry_run.stream == 7 and dry_run.pointer(1) != y.data_ptr()
    assert (launch.stream, launch.pointer(0), launch.pointer(1)) == (7, x.data_ptr(), y.data_ptr())
    assert launch.control.limit == 99
    assert driver.calls[-1] == "cuLaunchKernel" and "cuCtxSynchronize" not in driver.calls


def test_with_host_tensors_a_kernel_cannot_race_with_mutkerns_copies(driver, run):
    assert run(other_stream=7)[0] == DOUBLED
    assert driver.launches[0].stream == 0
