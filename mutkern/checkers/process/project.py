"""Tells the files of the code under test from those of its tests and of other packages."""

import fnmatch
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.overlay import home_of
from mutkern.corpus.program import Program
from mutkern.nvcc.build import Build

_TEST_NAMES = ("test_*", "*_test.py", "conftest.py", "test", "tests", "testing", "*testing.py")


@dataclass(frozen=True)
class Project:
    """The mutated files, and the library that they are part of."""

    program: Program
    build: Build | None = None  # every package in it is the library's

    @functools.cached_property
    def names(self) -> dict[Path, str]:
        """The name of each mutated file, by its path."""
        return {self.program.folder / name: name for name, _ in self.program.sources}

    def holds(self, file: Path) -> bool:
        """Whether code in this file is the library's, rather than a test's or another package's."""
        if self.build and (home := self._package_of(file)):
            return file in self.names or not any(map(is_test_name, file.relative_to(home.parent).parts))
        return file in self.names or any(
            file.is_relative_to(home)
            and (is_package or file.parent == home)
            and not any(map(is_test_name, file.relative_to(home).parts))
            for home, is_package in self._homes.items()
        )

    def is_own(self, file: Path) -> bool:
        """Whether a module must be imported anew in each trial, since it may build the mutated files."""
        is_built = bool(self.build and file.is_relative_to(self.build.folder))
        return is_built or self.holds(file) or any(map(file.is_relative_to, self._packages))

    def _package_of(self, file: Path) -> Path | None:
        if self.build and file.is_relative_to(self.build.folder) and (file.parent / "__init__.py").is_file():
            return home_of(file)
        return next(filter(file.is_relative_to, self._packages), None)

    @functools.cached_property
    def _packages(self) -> set[Path]:
        """The outermost packages around the mutated C++ files, which may lie deep among their data."""
        above = (
            [f for f in path.parents if (f / "__init__.py").is_file()]
            for path in self.names
            if path.suffix != ".py"
        )
        return {packages[-1] for packages in above if packages}

    @functools.cached_property
    def _homes(self) -> dict[Path, bool]:
        homes = {home: (home / "__init__.py").is_file() for home in map(home_of, self.names)}
        # Files that lie loose among tests, or in the project's root, are as likely the tests' helpers.
        return {
            home: is_package
            for home, is_package in homes.items()
            if is_package
            or not (home == self.program.folder or any(is_test_name(f.name) for f in home.iterdir()))
        }


def is_test_function(qualified_name: str) -> bool:
    """Tells whether a function is a test by pytest's default naming, or is defined inside one."""
    return bool(re.match(r"test(_|\b)|Test[A-Z_]\w*\.", qualified_name))


def is_test_name(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _TEST_NAMES)
