"""A second installation of the current jumpd, which a test may upgrade, break or delete."""

import shutil
import sysconfig
import venv
from pathlib import Path

from jumpd import __version__

from .site import ROOT


class Installation:
    def __init__(self, lab, version=__version__):
        prefix = lab.folder("installation")
        venv.create(prefix, symlinks=True)
        self.package, self.program = prefix / "source/jumpd", str(prefix / "bin/jumpd")
        packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
        (packages / "jumpd.pth").write_text(f"{self.package.parent}\n{sysconfig.get_path('purelib')}\n")
        Path(self.program).write_text(f"#!{prefix}/bin/python\nfrom jumpd.cli import main\n\nmain()\n")
        Path(self.program).chmod(0o755)
        self.install(version)

    def install(self, version):
        """As pip does it: the old files go, and new ones come."""
        self.remove()
        shutil.copytree(ROOT / "jumpd", self.package)
        (self.package / "__init__.py").write_text(f'__version__ = "{version}"\n')

    def remove(self):
        shutil.rmtree(self.package, ignore_errors=True)
