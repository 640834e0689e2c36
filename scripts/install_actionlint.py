# /// script
# dependencies = ["py-rattler==0.28.0"]
# ///
"""Install conda-forge's actionlint, with no need for conda: install_actionlint.py VERSION FOLDER"""

import asyncio
import sys

import rattler


async def install(version: str, folder: str) -> None:
    packages = await rattler.solve(
        ["conda-forge"],
        [f"actionlint =={version}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    version, folder = sys.argv[1:]
    try:
        asyncio.run(install(version, folder))
    except Exception as error:  # rattler's errors have no common base.
        sys.exit(
            f"actionlint {version} could not be installed from conda-forge: {error}\n"
            "Install it another way, and name it: make lint ACTIONLINT=/path/to/actionlint"
        )
