"""The config file: what it means, and what is said when it is wrong."""

import re
from pathlib import Path

import pytest

from jumpd.config.load import ConfigError, load, warnings
from jumpd.config.schema import Limits, Listen, Supervise
from jumpd.core.address import Address
from jumpd.core.routes import HopName
from jumpd.routing.plan import TunnelOptions, make_plan

EXAMPLE = Path(__file__).parents[2] / "config.example.toml"


@pytest.fixture
def config(tmp_path):
    def read(text):
        (tmp_path / "config.toml").write_text(text)
        return load(str(tmp_path / "config.toml"))

    return read


def test_the_example_loads_and_shows_the_real_defaults():
    example = load(str(EXAMPLE))
    assert (example.supervise, example.limits) == (Supervise(), Limits())
    assert example.listen == Listen(explicit=example.listen.explicit)
    assert example.route_for(Address("10.0.1.5", 22)).name == "acme"


def test_the_examples_commented_settings_load_too(config):
    text = re.sub(r"(?m)^# (?!ssh_config)(\w+ = |\[)", r"\1", EXAMPLE.read_text())
    assert config(text).bastions["prod"].proxy_command and config(text).forwards


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[supervise]\ndead_aftr = 3", "supervise.dead_aftr: unknown key; did you mean 'dead_after'"),
        ("[bastion.prod]", "bastion: unknown key; did you mean 'bastions'"),
        ("dead_after = 3", "dead_after: unknown key; it belongs under [supervise]"),
        ("[supervise]\ndead_after = '3 weeks'", "supervise.dead_after: '3 weeks' is not a duration; write"),
        ("[supervise]\ndead_after = true", "is not a duration"),
        ("[supervise]\ndead_after = nan", "out of range"),
        ("[supervise]\nwait = -1", "out of range"),
        ("[supervise]\nkeepalive_interval = 30", "must be shorter than dead_after"),
        ("[supervise]\nhelper = true", 'use "bastion" or "target"'),
        ("[supervise]\nprobe = 'no'", "supervise.probe: 'no' is not true or false"),
        ("[listen]\nssh = 'example.com:22'", "listen.ssh: 'example.com' is not an IP address"),
        ("[listen]\nssh = 9722", "listen.metrics: this is the SSH listener's address too"),
        ("[bastions.direct]", "'direct' is reserved"),
        ("[bastions.a]\nport = 70000", "bastions.a.port: '70000' is not a port"),
        ("[bastions.a]\nhost = '-oProxyCommand=x'", "bastions.a.host:"),
        ("[bastions.a]\nuser = 'a;b'", "bastions.a.user:"),
        ("[bastions.a]\n[bastions.A]", "names match in any letter case"),
        ("[routes]\nvia = 'a'", "start each entry with [[routes]]"),
        ("[[routes]]\ntargets = '*'", "routes[1].via: missing; add it"),
        ("[[routes]]\nvia = 'a'", "routes[1].targets: missing"),
        ("[[routes]]\nvia = 'a'\ntargets = '!x'", "nothing can match"),
        ("[[routes]]\nvia = 'a'\ntargets = '10.0.0.0/33'", "is not a network"),
        ("[[routes]]\nvia = 'a'\ntargets = 'a, b'", "is not one host, glob or network"),
        ("[[routes]]\nvia = 'a,'\ntargets = '*'", "has an empty hop"),
        ("[[routes]]\nname = 'a'\nvia = 'b'\n[[routes]]\nname = 'b'\nvia = 'a'", "only name each other"),
        ("[[forwards]]\nlisten = '0.0.0.0:80'\nto = 'a:80'", 'add allow = "all"'),
        ("[[forwards]]\nlisten = 80\nto = 'a'", "forwards[1].to: 'a' has no port"),
        ("ssh_config = 'missing'", "missing does not exist"),
        ("[listen]\nssh = 127.0.0.1:22", "is not valid TOML"),
        ("#" * (2 << 20), "over the limit of 1024 KiB"),
    ],
    ids=lambda value: value[:40],
)
def test_an_error_names_the_file_the_key_and_the_fix(config, tmp_path, text, expected):
    with pytest.raises(ConfigError) as raised:
        config(text)
    assert str(raised.value).startswith(f"{tmp_path}/config.toml: ") and expected in str(raised.value)


def test_check_exits_2_on_an_error_and_warns_of_a_long_resume(lab):
    jumpd = lab.jumpd("[supervise]\nresume = '2m'", start=False)
    done = jumpd.run("check")
    assert done.returncode == 0 and re.search("note: .*Terraform gives up by itself at 120 s", done.stderr)
    jumpd.write_config("[supervise]\nresum = 1")
    done = jumpd.run("check")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_a_resume_that_terraform_can_use_brings_no_warning(config):
    assert warnings(config("[supervise]\nresume = 100")) == []


ROUTES = """
[[routes]]
name = "db"
targets = "10.0.0.0/16"
ports = 5432
via = "db"
dead_after = "1m"
[[routes]]
name = "acme"
targets = ["!vault.internal", "10.0.0.0/16", "*.Internal", "fd00::/8"]
via = "a+ops@b:2222"
fallback = ["db", "direct"]
[[routes]]
targets = "*"
via = "direct"
"""


@pytest.mark.parametrize(
    ("host", "port", "label"),
    [
        ("10.0.3.4", 5432, "db"),
        ("10.0.3.4", 22, "acme"),
        ("10.1.3.4", 22, "direct"),
        ("app.internal", 22, "acme"),
        ("app.internal.", 22, "acme"),
        ("vault.internal", 22, "direct"),
        ("internal", 22, "direct"),
        ("fd00::5", 22, "acme"),
    ],
)
def test_the_first_matching_route_serves(config, host, port, label):
    assert make_plan(config(ROUTES), TunnelOptions(), Address(host, port), TunnelOptions()).label == label


def test_fallbacks_may_name_routes_and_a_route_may_share_its_bastions_name(config):
    ways = config(ROUTES).route_named("ACME").ways
    assert ways == ((HopName("a"), HopName("b", "ops", 2222)), (HopName("db"),), ())


def test_a_tunnels_choice_beats_runs_which_beats_the_routes(config):
    def dead_after(run, own):
        return make_plan(config(ROUTES), run, Address("10.0.0.1", 5432), own).settings.dead_after

    assert dead_after(TunnelOptions(), TunnelOptions()) == 60
    assert dead_after(TunnelOptions(), TunnelOptions("elsewhere")) == 20
    assert dead_after(TunnelOptions(None, {"dead_after": 5}), TunnelOptions()) == 5
    assert dead_after(TunnelOptions(None, {"dead_after": 5}), TunnelOptions(None, {"dead_after": 7})) == 7


def test_a_misspelt_bastion_brings_a_warning(config):
    (warning,) = warnings(config("[bastions.prod]\n[[routes]]\ntargets = '*'\nvia = 'prdo'"))
    assert warning.endswith("did you mean prod?")


@pytest.mark.parametrize(
    ("listen", "says"),
    [('proxy = "0.0.0.0:1080"', "use 127.0.0.1"), ('proxy = "1080"\nssh = "1080"', "change one of them")],
)
def test_the_proxy_must_be_on_loopback_and_have_its_own_port(tmp_path, listen, says):
    (path := tmp_path / "config.toml").write_text(f"[listen]\n{listen}\n")
    with pytest.raises(ConfigError, match=says):
        load(str(path))
