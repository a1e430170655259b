"""Install what the tests need, where that is possible, and name the rest. A missing tool is not an error."""

import os
import shutil
import subprocess
import sys
import tempfile

from . import CACHE, CONDA, DEBIAN, PYPI, UNPACKED, cached, find, how_to_get

APT_INSTALL = ["apt-get", "install", "-y", "-qq", "--no-install-recommends"]


def attempt(argv, **env):
    """Run an installer, and show its chatter only if it fails."""
    done = subprocess.run(
        argv, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        print((done.stdout + done.stderr)[-2000:])


def install_debian():
    packages = sorted({package for name, package in DEBIAN.items() if not find(name)})
    if not packages or os.geteuid() != 0 or not shutil.which("apt-get"):
        return
    print("installing", *packages, flush=True)
    apt_install(packages)


def apt_install(packages):
    attempt(["apt-get", "update", "-qq"])
    # Packages ask this script before they start a service, and 101 means no. One already there is kept.
    policy = "/usr/sbin/policy-rc.d"
    ours = not os.path.lexists(policy)
    if ours:
        with open(policy, "w") as script:
            script.write("#!/bin/sh\nexit 101\n")
        os.chmod(policy, 0o755)
    try:
        attempt([*APT_INSTALL, *packages], DEBIAN_FRONTEND="noninteractive")
    finally:
        if ours:
            os.unlink(policy)


def unpack_debian():
    for name, packages in UNPACKED.items():
        if shutil.which("apt-get") and not cached(name).exists():
            print("unpacking", *packages, flush=True)
            CACHE.mkdir(parents=True, exist_ok=True)
            # They must be of the installed systemd's version, so that is brought up to date first.
            if os.geteuid() == 0:
                apt_install(["systemd"])
            with tempfile.TemporaryDirectory() as folder:
                attempt(["env", "--chdir", folder, "apt-get", "download", "-qq", *packages])
                for package in os.listdir(folder):
                    attempt(["dpkg", "-x", os.path.join(folder, package), cached(name)])


def install_conda():
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    for name, (_, packages) in CONDA.items():
        if conda and not cached(name).exists():
            print("installing", *packages, flush=True)
            shutil.rmtree(CACHE / name, ignore_errors=True)  # what an interrupted install left
            channel = ["--override-channels", "-c", "conda-forge"]
            attempt([conda, "create", "-y", "-q", "-p", CACHE / name, *channel, *packages])


def install_pypi():
    for name, packages in PYPI.items():
        if not cached(name).exists():
            print("installing", name, flush=True)
            attempt(
                [
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "-q",
                    "--no-compile",
                    "--target",
                    cached(name),
                    *packages,
                ]
            )


def main():
    install_debian()
    unpack_debian()
    install_conda()
    install_pypi()
    for name in [*DEBIAN, *CONDA, *PYPI, *UNPACKED, "ansible-playbook"]:
        if not find(name):
            print(f"{name} is missing, so its tests will be skipped: {how_to_get(name)}")


if __name__ == "__main__":
    main()
