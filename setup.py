"""Builds the C extensions. They are optional: without a compiler the package uses slower Python."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("flash_data/codecs/native")

setup(
    ext_modules=[
        Extension(
            f"flash_data.codecs._{folder.name}",
            sources=sorted(map(str, folder.glob("*.c"))),
            depends=sorted(map(str, folder.glob("*.h"))),
            # Without the last two, float loops are not vectorised, or round differently on other processors.
            extra_compile_args=["-O3", "-fno-trapping-math", "-ffp-contract=off"],
            optional=True,
        )
        for folder in sorted(NATIVE.glob("*"))
        if any(folder.glob("*.c"))
    ]
)
