"""Builds the wheel: the Python package with librngckpt inside it, the shim and the rng-ckpt command, but no plugin.

The C is built by configure and make. RNGCKPT_WITH_PMIX is passed on as --with-pmix: a prefix, yes or no. By default
PMIx is used if pkg-config finds it.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.errors import ExecError

ROOT = Path(__file__).resolve().parent
SCRATCH = tempfile.TemporaryDirectory(prefix="rng-ckpt-wheel.")
WORK = Path(SCRATCH.name)
NEEDS = "building rng-ckpt takes a C compiler, make, pkg-config, jansson and nettle with their headers"


def run(*command: str | Path) -> None:
    if not shutil.which(command[0]) or subprocess.run(command, cwd=WORK).returncode:
        raise ExecError(f"{command[0]} failed; {NEEDS}, and from git also autoconf, automake and libtool")


def pkg_config(*arguments: str) -> str | None:
    if not shutil.which("pkg-config"):
        return None
    done = subprocess.run(["pkg-config", *arguments], capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


class Dependency:
    """It travels in the wheel, since compute nodes often lack what a login node has."""

    def __init__(self, name: str) -> None:
        directory = pkg_config("--variable=libdir", name)
        if directory is None:
            raise ExecError(f"pkg-config does not find {name}; {NEEDS}")
        self.shared = Path(directory, f"lib{name}.so")
        static = [f"-L{directory}", f"-l:lib{name}.a"]
        dynamic = [f"-L{directory}", f"-l{name}"]
        self.for_command = static if self.shared.with_suffix(".a").exists() else [*dynamic, f"-Wl,-rpath,{directory}"]
        self.bundled = not fits_in_library(static)
        self.for_library = dynamic if self.bundled else static

    def copy_to(self, directory: Path) -> None:
        """Under its soname, as libjansson.so.4 for libjansson.so.4.14.0."""
        shutil.copy(self.shared, directory / ".".join(self.shared.resolve().name.split(".")[:3]))


def fits_in_library(archive: list[str]) -> bool:
    """Not every static archive is position-independent."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    (WORK / "probe.map").write_text("{ local: *; };")
    probe = [*compiler, "-shared", "-Wl,--version-script=probe.map,--whole-archive", *archive, "-Wl,--no-whole-archive"]
    return bool(shutil.which(compiler[0])) and not subprocess.run(probe, cwd=WORK, capture_output=True).returncode


def make(target: str, *libraries: str) -> None:
    run(
        "make",
        f"-j{min(os.cpu_count() or 1, 8)}",
        target,
        "JANSSON_LIBS=",
        "NETTLE_LIBS=",
        f"LIBS={' '.join(libraries)}",
    )


@functools.cache
def build_c() -> list[Dependency]:
    jansson, nettle = Dependency("jansson"), Dependency("nettle")
    pmix = os.environ.get("RNGCKPT_WITH_PMIX") or ("no" if pkg_config("--exists", "pmix") is None else "yes")
    if not (ROOT / "configure").exists():
        (ROOT / "build-aux/m4").mkdir(parents=True, exist_ok=True)
        run("autoreconf", "--install", ROOT)
    run(ROOT / "configure", "--disable-dependency-tracking", "--without-slurm", f"--with-pmix={pmix}")
    make("lib/libcore.la")
    make("plugin/liblogic.la")
    make("lib/librngckpt.la", *jansson.for_library, *nettle.for_library, "-ldl -lpthread -Wl,-rpath,'$$ORIGIN'")
    make("cli/rng-ckpt", *jansson.for_command, *nettle.for_command, "-ldl -lpthread")
    return [jansson, nettle]


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        for name in ("shim/rngckpt_shim.py", "shim/rngckpt_source.py", "shim/rngckpt_start.py", "rngckpt.pth"):
            shutil.copy(ROOT / "python" / name, self.build_lib)
        package = Path(self.build_lib, "rngckpt")
        for dependency in build_c():
            if dependency.bundled:
                dependency.copy_to(package)
        shutil.copy(WORK / "lib/.libs/librngckpt.so.0", package)


class BuildCommand(Distribution().get_command_class("build_scripts")):  # type: ignore[misc]
    """setuptools' own reads each script as text."""

    def run(self) -> None:
        build_c()
        self.mkpath(self.build_dir)
        shutil.copy(WORK / "cli/rng-ckpt", self.build_dir)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildWheel(bdist_wheel):
    """One wheel serves every Python of a platform, since the library is loaded with ctypes."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r"AC_INIT\(\[rng-ckpt\], \[(.+?)\]", (ROOT / "configure.ac").read_text())[0],
    package_dir={"": "python"},
    packages=find_packages("python", include=["rngckpt*"]),
    scripts=["cli/rng-ckpt"],
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildPackage, "build_scripts": BuildCommand, "bdist_wheel": BuildWheel},
    options={"build": {"build_base": str(WORK / "setuptools")}, "egg_info": {"egg_base": str(WORK)}},
)
