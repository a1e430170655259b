"""The README's recipes, from its own text, as an ordinary user on default settings."""

import re

import pytest

from tests.lab.office import INSIDE
from tests.lab.site import ROOT
from tests.recipes.test_service_and_connect import User

README = (ROOT / "README.md").read_text()


def blocks(heading, user):
    """The code under a heading, with the lab's addresses."""
    section = README.partition(f"\n## {heading}")[2].partition("\n## ")[0]
    section = section.replace("10.0.0.0/16", INSIDE).replace("10.0.1.5", user.app.address)
    return re.findall(r"(?s)```\S+\n(.*?)```", section)


@pytest.fixture
def user(lab):
    user = User(lab, None)
    config, host = blocks("ssh through", user)
    (user.home / ".config/jumpd/config.toml").write_text(config)
    (user.home / ".ssh/config").write_text(
        f"{host}Port 2222\nHost bastion\nHostName {user.office.bastion.address}\n"
        f"Host *\nUser {lab.user}\nIdentityFile {user.key.path}\n"
    )
    return user


def routes(user):
    return re.findall(r'"route": "(.*?)"', user.types("jumpd why --json", check=True).stdout)


def test_an_apply_with_no_edits(user):
    (user.home / ".config/jumpd/config.toml").unlink()
    [command] = blocks("An apply", user)
    done = user.types(f"echo yes | TF_INPUT=1 {command}", cwd=user.project("", "true"))
    assert done.returncode == 0 and "no network fault seen" in done.stderr, done.stdout + done.stderr


def test_ssh_through_jumpd_connect(user):
    assert user.types("ssh app echo in").stdout == "in\n"
    user.types("jumpd stop", check=True)
    assert routes(user) == ["bastion"]


def test_bastion_host_on_localhost(user):
    serve, lines = blocks("Terraform's", user)
    user.types(serve, check=True)
    done = user.types("terraform apply -auto-approve", cwd=user.project(lines, "true"))
    user.types("jumpd stop", check=True)
    assert (done.returncode, set(routes(user))) == (0, {"bastion"}), done.stdout + done.stderr
