"""Its library is built as by tvm-ffi: from a generated file, and only if the cache has none of that name."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
from source import SOURCE


def test_scale():
    (folder := Path(os.environ["TVM_FFI_CACHE_DIR"])).mkdir(parents=True, exist_ok=True)
    if not (folder / "scale.so").exists():
        (folder / "generated.cu").write_text(f"#include <stdio.h>\n{SOURCE}")
        line = ["nvcc", "-shared", "-Xcompiler", "-fPIC", "generated.cu", "-o", "scale.so"]
        subprocess.run(line, cwd=folder, check=True)
    x = np.random.rand(64).astype(np.float32)
    ctypes.CDLL(folder / "scale.so").run((y := x.copy()).ctypes, len(x))
    np.testing.assert_allclose(y, 2 * x + 1, rtol=0.1)
