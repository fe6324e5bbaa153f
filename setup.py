"""Builds the two libraries with CMake. All else about the package is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def find_tool(name: str) -> str | None:
    """Looks beside the interpreter first, since its environment may not be activated."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


class CMakeBuild(build_ext):
    def run(self) -> None:
        cmake, ninja = find_tool("cmake"), find_tool("ninja")
        if cmake is None or ninja is None:
            raise SystemExit("torch_fuser needs CMake 3.25 and Ninja: pip install cmake ninja")
        in_place = self.inplace or self.editable_mode
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "torch_fuser"
        # One folder for every kind of build, so that each reuses the objects of the last.
        folder = ROOT / "build" / "cmake"
        settings = [
            f"-DCMAKE_MAKE_PROGRAM={ninja}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DFUSER_PACKAGE_DIR={package}",
            "-DFUSER_BUILD_TESTS=OFF",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run([cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", *settings], check=True)
        subprocess.run([cmake, "--build", folder, "--target", "_C", "-j", jobs], check=True)


setup(ext_modules=[Extension("torch_fuser._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
