"""`setup ssh --install` and `--uninstall` change the block, and nothing else."""

import os
import pwd
import stat
from types import SimpleNamespace

import pytest

from jumpd.cli import ssh_install
from jumpd.config.schema import Config
from jumpd.openssh.query import EffectiveConfig
from tests.lab import JUMPD
from tests.release import RELEASE, filled

OWN = b"User ann\nHost app\n  ProxyJump gw\nHost gw\n  HostName 127.0.0.1"


@pytest.fixture
def user(lab):
    jumpd = lab.jumpd(f'ssh_config = "{lab.dir}/config"', start=False)
    return lab.dir / "config", lambda *options, check=True: jumpd.run("setup", "ssh", *options, check=check)


@pytest.mark.parametrize(
    "text",
    [OWN, OWN + b"\n", OWN.replace(b"\n", b"\r\n"), b"# caf\xe9\n\n" + OWN, b"#\t\n" + OWN + b"\n\n\n"],
    ids=["no final newline", "plain", "CRLF", "Latin-1", "blank lines"],
)
def test_every_byte_the_mode_and_a_symlink_are_kept(lab, user, text):
    config, setup = user
    (real := lab.folder("dotfiles") / "ssh").write_bytes(text)
    real.chmod(0o640)
    config.symlink_to(real)
    assert setup("--install").stdout == ""
    installed = real.read_bytes()
    assert installed.endswith(text) and b"--adopt app" in installed
    assert (lab.dir / ".config.before-jumpd").read_bytes() == text
    assert "has this block already" in setup("--install").stderr
    setup("--install", "--resume", "8h")
    assert real.read_bytes().count(b"--adopt") == real.read_bytes().count(b"--resume 8h") == 1
    setup("--uninstall")
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode), config.is_symlink()) == (text, 0o640, True)
    assert os.listdir(real.parent) == ["ssh"]
    assert "has no block" in setup("--uninstall").stderr


@pytest.mark.parametrize("name", ["ssh_config", "ssh_config_resume", "ssh_config_hosts", "ssh_config_via"])
def test_the_first_releases_block_is_replaced(lab, user, name):
    config, setup = user
    config.write_bytes(OWN)
    new = setup().stdout
    config.write_bytes(filled(RELEASE / "setup" / name, {"JUMPD": JUMPD, "HOME": lab.dir}).encode() + OWN)
    setup("--install")
    assert config.read_bytes() == new.encode() + OWN


def test_lines_below_a_block_that_stood_further_down_still_apply_to_every_host(user):
    config, setup = user
    config.write_bytes(OWN)
    config.write_bytes(b"Host first\n  Port 1\n" + setup().stdout.encode() + OWN)
    setup("--uninstall")
    assert config.read_bytes() == b"Host first\n  Port 1\nHost *\n" + OWN


def test_a_block_in_an_included_file_is_replaced_there(lab, user):
    config, setup = user
    config.write_bytes(main := f"Include {lab.folder('conf.d')}/*\n".encode() + OWN)
    (included := next(lab.dir.glob("conf.d*")) / "jumpd").write_text(setup().stdout)
    for _ in range(2):
        setup("--install", "--resume", "8h")
    assert (config.read_bytes(), included.read_text().count("--resume 8h")) == (main, 1)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("# The lines below", "IdentityFile x\n# The lines below"), "IdentityFile x"),
        (("# END jumpd", ""), "END jumpd"),
        (("# The lines below", "Host mine\n  ServerAliveInterval 99\n# The lines below"), "Host mine"),
    ],
)
def test_a_block_that_has_been_edited_is_refused_and_nothing_is_lost(user, edit, words):
    config, setup = user
    config.write_bytes(OWN)
    config.write_bytes(text := setup().stdout.replace(*edit).encode() + OWN)
    for option in ("--install", "--uninstall"):
        done = setup(option, check=False)
        assert (done.returncode, words in done.stderr, config.read_bytes()) == (2, True, text)


def test_the_block_comes_out_of_a_file_that_ssh_rejects(user):
    config, setup = user
    config.write_bytes(OWN)
    config.write_bytes(setup().stdout.encode() + OWN + b"\nNoSuchOption 1\n")
    assert "ssh rejects its config" in setup("--install", check=False).stderr
    setup("--uninstall")
    assert config.read_bytes() == OWN + b"\nNoSuchOption 1\n"


def test_a_missing_file_and_its_folder_are_made_for_their_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=tmp_path))
    monkeypatch.setattr(ssh_install, "read_files", lambda config: EffectiveConfig())
    ssh_install.put(Config(""), "the block\n")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in (".ssh", ".ssh/config")]
    assert (modes, (tmp_path / ".ssh/config").read_text()) == ([0o700, 0o600], "the block\n")
