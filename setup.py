"""Builds the C extensions. They are optional: without a compiler the package uses slower Python.

With FLASH_DATA_NEEDS_C=1, as for wheels that others will install, a failed build is an error.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

CODECS = Path("flash_data/codecs")
WINDOWS = sys.platform == "win32"
# One build then serves Python 3.11 and all later ones. Free-threaded Pythons have no such interface.
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")

FLAGS = ["-O3", "-Werror=implicit-function-declaration"]
# Without these, float loops are not vectorised, or round differently on other processors.
FLAGS += ["-fno-trapping-math", "-ffp-contract=off"]
options = {"bdist_wheel": {"py_limited_api": "cp311"}} if ABI3 else {}
if WINDOWS and shutil.which("gcc"):
    # The C needs GCC or Clang. MinGW's GCC does not align the stack for AVX.
    options["build_ext"] = {"compiler": "mingw32"}
    FLAGS += ["-Wa,-muse-unaligned-vector-move"]

# Python would import an earlier build for one version in place of the new one.
for earlier in CODECS.glob("_*.cpython-*.so"):
    earlier.unlink()

setup(
    ext_modules=[
        Extension(
            f"flash_data.codecs._{folder.name}",
            sources=sorted(file.as_posix() for file in folder.glob("*.c")),
            depends=sorted(file.as_posix() for file in folder.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if ABI3 else [],
            py_limited_api=ABI3,
            extra_compile_args=FLAGS,
            # auditwheel refuses a module that names no C library.
            extra_link_args=["-Wl,--no-as-needed", "-lc"] if sys.platform == "linux" else [],
            # Else MinGW would link the library of one version of Python.
            libraries=["python3"] if WINDOWS and ABI3 else [],
            optional=not os.environ.get("FLASH_DATA_NEEDS_C"),
        )
        for folder in sorted(CODECS.glob("native/*"))
        # Windows lets nobody cut a mapped file short, so there is nothing to guard against.
        if any(folder.glob("*.c")) and not (WINDOWS and folder.name == "guard")
    ],
    options=options,
)
