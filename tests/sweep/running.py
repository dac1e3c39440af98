"""Runs forms on a device, always as PTX for sm_89."""

import warnings
from dataclasses import dataclass

import numpy as np

from mutkern.compile import nvrtc
from mutkern.device.base import SIMULATED_ARCH, KernelHang
from sweep import cuda_forms, cuda_templates, triton_forms


@dataclass(frozen=True)
class Outcome:
    ptx: str  # empty if the compiler rejects the form
    result: np.ndarray | None
    error: str = ""


class _AsSm89:
    """A device that keeps the PTX that it is given."""

    arch, capability, ptx = SIMULATED_ARCH, SIMULATED_ARCH, ""

    def __init__(self, device):
        self.device, self.shared_limit, self.is_simulated = device, device.shared_limit, device.is_simulated

    def load(self, kernel):
        self.ptx = kernel.ptx
        return self.device.load(kernel)


def all_forms():
    return [*cuda_templates.forms(), *cuda_forms.forms(), *triton_forms.forms()]


def run(forms, device):
    """Yields the outcome of each form."""
    nvrtc.compile_batch([form.unit for form in forms if isinstance(form, cuda_forms.CudaForm)])
    for form in forms:
        watched = _AsSm89(device)
        try:
            with warnings.catch_warnings(action="ignore"):
                result, error = form.run(watched), ""
        except (Exception, KernelHang) as failure:
            result, error = None, f"{type(failure).__name__}: {str(failure).strip()[-200:]}"
        yield Outcome(watched.ptx, result, error)
