"""Runs in place of nvcc and of the linker, in a project's build. preload.c starts it.

For nvcc it keeps one architecture, and records how each source is compiled. For the linker it adds hook.c.
It runs once for each object, so it imports only the standard library.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEPT = "@KEPT@"  # in a recorded step, the folder of the intermediate files
TAG = "mutkern-variant-"  # with a number, the file name that `#line` gives to a variant's code

_ARCHITECTURE_FLAGS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_KEEP_FLAGS = ("-keep-dir", "--keep-dir")
_INHERITED = re.compile(r"CPATH|C(PLUS)?_INCLUDE_PATH")
_PROBE = re.compile(r"CompilerId|CMakeScratch|CMakeTmp|TryCompile")
# hook.c defines the wrappers of the first group, and calls the real functions of the second.
_OWN = "RegisterFatBinary RegisterFunction RegisterVar RegisterManagedVar PushCallConfiguration"
_OWN += " PopCallConfiguration GetKernel LaunchKernel LaunchKernel_ptsz"
_CALLED = ("cudaLaunchKernel", "cudaLaunchKernel_ptsz", "cudaFuncGetAttributes", "cudaGetSymbolAddress")
_NVIDIA_LIBRARY = re.compile(r"lib(cudart|cudadevrt|culibos|cu\w+_static|nccl)\w*\.a")


def errors_by_variant(output: str) -> dict[int | None, str]:
    """The compiler's first error for each variant. One that concerns no variant has the key None."""
    found: dict[int | None, str] = {}
    starts = [m.start() for m in re.finditer(r"^.*[:)] (?:\w+ )?(?:error|warning)\b.*:", output, re.M)]
    for start, end in zip(starts, [*starts[1:], len(output)], strict=False):
        if error := re.match(r".*?[:)] (?:\w+ )?error\b[^:\n]*: *(.*)", output[start:end]):
            tag = re.search(rf"{TAG}(\d+)", output[start:end])
            found.setdefault(int(tag[1]) if tag else None, error[1])
    return found


def edited_files(texts: dict[str, str]) -> dict[str, str]:
    """The environment in which the compiler reads other files in place of some."""
    return {"MUTKERN_EDITED": "".join(f"{path}\n{other}\n" for path, other in texts.items())}


def _split_off(words: list[str], flags: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str]]]:
    kept, taken, rest = [], [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag in flags:
            taken.append((flag, value if equals else next(rest, "")))
        else:
            kept.append(word)
    return kept, taken


def for_one_device(words: list[str], device: int, is_simulated: bool) -> list[str]:
    """Keeps only the architecture that CUDA would choose for this device."""
    kept, taken = _split_off(words, _ARCHITECTURE_FLAGS)
    if any("lto_" in value for _, value in taken):
        return words
    values = [value for flag, value in taken if flag not in ("-code", "--gpu-code")]
    found = [re.search(r"(?:^|arch=)(?:compute|sm)_(\d+)([af]?)", value) for value in values]
    offered = sorted((int(match[1]), match[2]) if match else (device, "") for match in found)
    fitting = [(n, suffix) for n, suffix in offered if n == device or (n < device and suffix != "a")]
    if not (chosen := fitting[-1:] or offered[:1] * is_simulated):
        return words
    number, suffix = chosen[0]
    code = f"compute_{number}{suffix}" if is_simulated else f"sm_{device}{suffix}"
    return [*kept, f"-gencode=arch=compute_{number}{suffix},code={code}"]


def _compile(nvcc: str, words: list[str], settings: dict[str, Any]) -> int:
    if _PROBE.search(" ".join((str(Path.cwd()), *words))):  # CMake is finding out what the compiler can do
        return subprocess.call([nvcc, *words])
    words = for_one_device(words, settings["architecture"], settings["is_simulated"])
    with tempfile.TemporaryDirectory(dir=settings["folder"], prefix="nvcc") as kept:
        line = [
            nvcc,
            *_split_off(words, _KEEP_FLAGS)[0],
            "--keep",
            "--keep-dir",
            kept,
        ]
        listed = subprocess.run([*line, "--dryrun"], capture_output=True, text=True, errors="replace")
        # With --threads, a step ends by redirecting its output.
        steps = re.findall(r"^#\$ (.*?)(?: > .*_stderr)?$", listed.stderr.replace(kept, KEPT), re.M)
        if not any("cicc" in step and "--orig_src_path_name" in step for step in steps):
            return subprocess.call([nvcc, *words])
        # The program must not start before its code is on record.
        building = [word for word in line if word not in ("-run", "--run")]
        result, dropped = _with_launch_mutants(building, settings["edited"])
        if result.returncode == 0:
            for record, files in _units(steps, kept):
                _store(Path(settings["folder"]), record | {"dropped": dropped}, files)
        sys.stdout.buffer.write(result.stdout)
        sys.stderr.buffer.write(result.stderr)
        if result.returncode or building == line:
            return result.returncode
        sys.stdout.flush()
        return subprocess.call(steps[-1].replace(KEPT, kept), shell=True)


def _with_launch_mutants(
    line: list[str], edited: dict[str, str]
) -> tuple[subprocess.CompletedProcess[bytes], dict[str, str]]:
    """Compiles with the mutants of launch code, but for those that do not compile. "" stands for all."""
    dropped: dict[str, str] = {}
    while True:
        flags = [f"-DMUTKERN_WITHOUT_{number}" for number in dropped if number]
        environment = os.environ | edited_files({} if "" in dropped else edited)
        result = subprocess.run([*line, *flags], capture_output=True, env=environment)
        if result.returncode == 0 or not edited or "" in dropped:
            return result, dropped
        errors = errors_by_variant((result.stdout + result.stderr).decode(errors="replace"))
        new = {
            str(number): error for number, error in errors.items() if number and str(number) not in dropped
        }
        dropped |= new or {"": errors.get(None, "")}


def _units(steps: list[str], kept: str) -> Iterator[tuple[dict[str, Any], dict[str, Path]]]:
    """Yields the record of each source, and its intermediate files by their roles."""
    variables = {match[1]: match[2].strip() for step in steps if (match := re.match(r"(\w+)=(.*)", step))}
    variables |= {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    compiling = {shlex.split(step)[-1]: step for step in steps if "cicc" in step and "--orig_src" in step}
    for step in (step for output, step in compiling.items() if output.endswith(".ptx")):
        words = shlex.split(step)
        names = {"ptx": words[-1], "text": words[-3], "id": words[words.index("--module_id_file_name") + 1]}
        names["stub"] = words[words.index("--stub_file_name") + 1]
        names["image"] = f"{KEPT}/{words[words.index('--include_file_name') + 1].removesuffix('.c')}"
        files = {role: Path(name.replace(KEPT, kept)) for role, name in names.items()}
        if all(file.exists() for file in files.values()):
            read = re.findall(r'^# \d+ "([^"]+)"', files["text"].read_text("latin-1"), re.M)
            paths = {Path(os.fsdecode(name.encode("latin-1"))).resolve() for name in set(read)}
            record = {
                "source": str(Path(words[words.index("--orig_src_path_name") + 1]).resolve()),
                "directory": str(Path.cwd()),
                "environment": variables,
                "preprocess": next(s for s in steps if " -E " in s and shlex.split(s)[-1] == names["text"]),
                "compile": step,
                "outputs": {role: name.removeprefix(f"{KEPT}/") for role, name in names.items()},
                "files": sorted(str(path) for path in paths if path.is_file()),
                "kernels": re.findall(r"^[.\w ]*\.entry ([\w$]+)", files["ptx"].read_text("latin-1"), re.M),
                "variables": re.findall(
                    r"Variable\(\w+, __shadow_var\((\w+)", files["stub"].read_text("latin-1")
                ),
            }
            yield record, files


def _store(folder: Path, record: dict[str, Any], files: dict[str, Path]) -> None:
    identity = repr((record["preprocess"], record["compile"])).encode()
    key = hashlib.sha256(identity + files["text"].read_bytes() + files["id"].read_bytes()).hexdigest()
    partial = Path(tempfile.mkdtemp(dir=files["ptx"].parent))
    for role in ("ptx", "id"):
        shutil.copyfile(files[role], partial / role)
    (partial / "unit.json").write_text(json.dumps(record))
    with contextlib.suppress(OSError):  # it has been compiled before
        partial.rename(folder / "units" / key)
    with contextlib.suppress(FileExistsError):
        (folder / "images" / hashlib.sha256(files["image"].read_bytes()).hexdigest()).symlink_to(
            f"../units/{key}"
        )


def _link(linker: str, words: list[str], settings: dict[str, Any]) -> int:
    name, *words = words
    given = [part for word in words for part in _expanded(word)]
    is_probe = bool(_PROBE.search(" ".join((str(Path.cwd()), *given))))
    needed = set() if is_probe or "-r" in given else _undefined_symbols(given)
    wrapped = sorted(
        symbol for symbol in needed if symbol in _CALLED or re.fullmatch(settings["wrapped"], symbol)
    )
    if not wrapped and not needed & {"__cudaRegisterFatBinary", "mutkern_chosen"}:
        return subprocess.call([name, *words], executable=linker)
    # A strong reference keeps CUDA's runtime in the link. Another library may be missing, if unused.
    own = [f"__cuda{name}" for name in _OWN.split()]
    kinds = {symbol: "REAL" if symbol.startswith("cuda") else "WEAK" for symbol in wrapped}
    definitions = " ".join(f"{kind}({symbol}) WRAP({symbol})" for symbol, kind in kinds.items())
    with tempfile.TemporaryDirectory(dir=settings["folder"], prefix="link") as folder:
        source, hook = Path(__file__).with_name("hook.c"), f"{folder}/hook.o"
        subprocess.run(
            ["cc", "-c", "-O1", "-fPIC", f"-DMUTKERN_WRAPPED={definitions}", source, "-o", hook], check=True
        )
        flags = [f"--wrap={symbol}" for symbol in (*own, *_CALLED, *wrapped)]
        if "__cudaRegisterFatBinary" in needed:
            flags.append("--undefined=__cudaRegisterFatBinaryEnd")
        first = next(n for n, word in enumerate(words) if word.endswith(".o") or word.startswith("@"))
        line = [name, *words[:first], hook, *words[first:], *flags, "-ldl", "-lpthread"]
        return subprocess.call(line, executable=linker)


def _expanded(word: str) -> list[str]:
    return shlex.split(Path(word[1:]).read_text()) if word.startswith("@") else [word]


def _undefined_symbols(words: list[str]) -> set[str]:
    """What the project's own objects and archives need from elsewhere."""
    folders = [Path(word[2:]) for word in words if word.startswith("-L")]
    inputs = [Path(word) for word in words if word.endswith((".o", ".a", ".obj"))]
    inputs += [folder / f"lib{word[2:]}.a" for word in words if word.startswith("-l") for folder in folders]
    own = [path for path in inputs if path.is_file() and not _NVIDIA_LIBRARY.fullmatch(path.name)]
    own = [path for path in own if not path.resolve().is_relative_to("/usr/lib")]
    table = subprocess.run(["nm", "-gP", *own], capture_output=True, text=True).stdout if own else ""
    symbols = re.findall(r"^(\w+) (\w)\b", table, re.M)
    return {name for name, kind in symbols if kind in "Uw"} - {
        name for name, kind in symbols if kind not in "Uw"
    }


if __name__ == "__main__":
    tool, program, *arguments = sys.argv[1:]
    given = json.loads(Path(os.environ["MUTKERN_BUILD"]).read_text())
    code = (
        _compile(program, arguments[1:], given)
        if tool == "MUTKERN_IN_NVCC"
        else _link(program, arguments, given)
    )
    sys.exit(code if code >= 0 else 128 - code)
