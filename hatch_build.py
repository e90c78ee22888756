"""The build's one step of our own: compiling the int8 kernels, where there is a compiler."""

import runpy
import shutil
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = "bertie/runtimes/native"


class Kernels(BuildHookInterface):
    def initialize(self, version, build_data):
        native, self.scratch = Path(self.root, "src", NATIVE), tempfile.mkdtemp()
        compile_all = runpy.run_path(str(native / "compiling.py"))["compile_for_this_platform"]
        if version == "editable":
            compile_all(native)
        elif built := compile_all(Path(self.scratch)):
            build_data["force_include"] |= {str(path): f"{NATIVE}/{path.name}" for path in built}
            # They are loaded by ctypes, so one wheel serves every version of Python.
            # Only auditwheel may promise that a wheel suits other Linuxes.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self.scratch)
