"""Real programs on projects with no jumpd line, under `--capture` and `--proxy`, as an ordinary user."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.lab import Lab, need, wait_for
from tests.lab.office import INSIDE, Office, forbidding
from tests.lab.site import PIPES, ROOT
from tests.lab.terraform import _need_pty
from tests.scenes import outage, seconds_to_exit

DEAD_AFTER = 4
CAPTURE = ["--capture", f"{INSIDE},*.internal"]
APPLY = ["apply", "-auto-approve", "-no-color"]


@pytest.fixture(scope="module")
def office():
    _need_pty()
    with Lab() as lab:
        yield Office(lab)


@pytest.fixture(scope="module")
def query(office):
    return office.postgres()


def job(office):
    """A remote command that waits while a file exists, so that a test can cut the link under it."""
    return (
        f"echo remote-under-way; cd {office.target.tmp}; touch started; while [ -e hold ]; do sleep 0.1; done"
    )


def server_module(office, bastion=""):
    """As in a registry module, the connection's settings can't be changed from outside."""
    connection = f"""connection {{
        host        = self.input
        user        = "{office.lab.user}"
        private_key = file("{office.key}")
        agent       = false
        script_path = "{office.target.tmp}/script-%RAND%.sh"
        {bastion}
      }}"""
    return f"""
    variable "host" {{}}
    resource "terraform_data" "server" {{
      input = var.host
      {connection}
      provisioner "remote-exec" {{ inline = ["{job(office)}"] }}
      provisioner "remote-exec" {{
        when   = destroy
        inline = ["echo goodbye from $SSH_CONNECTION"]
      }}
    }}"""


def database(role):
    return f"""
    terraform {{
      required_providers {{
        postgresql = {{ source = "registry.terraform.io/hashicorp/postgresql" }}
      }}
    }}
    provider "postgresql" {{
      host     = "db.internal"
      username = "admin"
      sslmode  = "disable"
    }}
    resource "postgresql_role" "app" {{ name = "{role}" }}
    """


def initialised(office, program, files):
    folder = office.project(files)
    plugins = Path(need("postgres")).parents[1] / "plugins"
    office.as_user([need(program), "init", f"-plugin-dir={plugins}"], cwd=folder, check=True)
    return folder


def whole_project(office, program, role):
    ssh = shlex.join(office.ssh("app.internal", "echo local-exec got in"))
    main = f"""{database(role)}
    module "server" {{
      source     = "./server"
      host       = "{office.target.address}"
      depends_on = [postgresql_role.app, terraform_data.call]
    }}
    resource "terraform_data" "call" {{
      provisioner "local-exec" {{ command = "{ssh}" }}
    }}"""
    return initialised(office, program, {"main.tf": main, "server/main.tf": server_module(office)})


def succeeds(office, folder, *arguments, **how):
    """Returns the output, and the (program, target, route) of each tunnel."""
    report = office.home / "report.json"
    done = office.run("--fail-if-unused", "--report", report, *arguments, cwd=folder, **how)
    assert done.returncode == 0 and "no network fault seen" in done.stderr, done.stdout + done.stderr
    tunnels = json.loads(report.read_text())["tunnels"]
    return done.stdout, {
        (one["client"] and one["client"]["name"], one["target"], one["route"]) for one in tunnels
    }


class UnderWay:
    """A run whose remote job has started, and lasts until `release`."""

    def __init__(self, office, folder, *arguments):
        self._hold, self._output = office.target.tmp / "hold", folder / "output"
        self._hold.touch()
        started = office.target.tmp / "started"
        started.unlink(missing_ok=True)
        with self._output.open("w") as output:
            self.process = office.run(*arguments, cwd=folder, wait=False, stdout=output, stderr=output)
        wait_for(lambda: started.exists() or self.process.poll() is not None, 60, "the remote job")
        assert self.process.poll() is None, self.output()

    def output(self):
        return self._output.read_text()

    def release(self):
        self._hold.unlink()


def fails_in_time(office, folder, cause, *arguments):
    run = UnderWay(office, folder, "--dead-after", f"{DEAD_AFTER}s", *arguments)
    try:
        office.network.link.silence()
        [took] = seconds_to_exit(run.process)
    finally:
        office.network.link.restore()
        run.release()
    assert run.process.returncode != 0 and f"cut [{cause}]" in run.output(), run.output()
    assert took <= DEAD_AFTER + 2, run.output()


@pytest.mark.slow
def test_terraform_plans_applies_and_destroys_in_separate_runs(office, query):
    folder, run = whole_project(office, "terraform", "one"), [*office.via, *CAPTURE, "--", need("terraform")]
    office.run(*run, "plan", "-out=saved", cwd=folder, check=True)
    output, tunnels = succeeds(office, folder, *run, *APPLY, "saved")
    assert "(remote-exec): remote-under-way" in output and "(local-exec): local-exec got in" in output
    assert query("select rolname from pg_roles where rolname = 'one'") == "one"
    assert {(program, target) for program, target, _ in tunnels} == {
        ("terraform", f"{office.target.address}:22"),
        ("ssh", "app.internal:22"),
        ("terraform-provi", "db.internal:5432"),
    }
    # This run is as in a default container.
    output, _ = succeeds(office, folder, *run, *APPLY, "-destroy", under=forbidding("pidfd_getfd"))
    assert f"(remote-exec): goodbye from {office.bastion.host.links[1].address} " in output
    assert query("select count(*) from pg_roles where rolname = 'one'") == "0"


@pytest.mark.parametrize("program", ["terraform", pytest.param("tofu", marks=pytest.mark.slow)])
def test_an_apply_on_a_silent_link_fails_in_time(office, query, program):
    folder = whole_project(office, program, f"cut_{program}")
    fails_in_time(office, folder, "bastion_silent", *office.via, *CAPTURE, "--", need(program), *APPLY)


def test_opentofu_applies(office, query):
    folder = whole_project(office, "tofu", "two")
    output, tunnels = succeeds(office, folder, *office.via, *CAPTURE, "--", need("tofu"), *APPLY)
    assert "(remote-exec): remote-under-way" in output and len(tunnels) == 3
    assert query("select rolname from pg_roles where rolname = 'two'") == "two"


@pytest.mark.parametrize("seconds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_with_resume_an_apply_survives_an_outage(office, query, seconds):
    folder = whole_project(office, "terraform", f"held_{seconds}")
    options = ["--resume", "90s", *(["--dead-after", f"{DEAD_AFTER}s"] if seconds < 20 else [])]
    run = UnderWay(office, folder, *office.via, *CAPTURE, *options, "--", need("terraform"), *APPLY)
    try:
        outage(office.network.link, seconds)
    finally:
        run.release()
    assert run.process.wait(90) == 0 and "resumed after an outage" in run.output(), run.output()


def test_a_module_that_names_its_own_bastion_is_carried_direct_and_fails_in_time(office):
    module = server_module(office, f'bastion_host = "{office.bastion.address}"')
    main = f'module "server" {{\n source = "./server"\n host = "{office.target.address}"\n}}'
    folder = initialised(office, "terraform", {"main.tf": main, "server/main.tf": module})
    run = ["--capture", "*:22", "--", need("terraform"), *APPLY]
    output, tunnels = succeeds(office, folder, *run)
    assert "(remote-exec): remote-under-way" in output
    assert tunnels == {("terraform", f"{office.bastion.address}:22", "direct")}
    (folder / "terraform.tfstate").unlink()
    fails_in_time(office, folder, "target_silent", *run)


def packer(office):
    template = f"""
    source "null" "app" {{
      ssh_host                     = "app.internal"
      ssh_username                 = "{office.lab.user}"
      ssh_private_key_file         = "{office.key}"
      ssh_disable_agent_forwarding = true
    }}
    build {{
      sources = ["source.null.app"]
      provisioner "shell" {{
        inline        = ["{job(office)}"]
        remote_folder = "{office.target.tmp}"
      }}
    }}"""
    return office.project({"main.pkr.hcl": template}), [need("packer"), "build", "."]


def ansible(office):
    ssh_args = "-F /dev/null -o UserKnownHostsFile=/dev/null -o ControlMaster=auto -o ControlPersist=60s"
    config = f"[defaults]\nhost_key_checking = false\n[ssh_connection]\nssh_args = {ssh_args}\n"
    play = [{"hosts": "all", "gather_facts": False, "tasks": [{"raw": job(office)}]}]
    folder = office.project({"ansible.cfg": config, "play.yml": json.dumps(play)})
    login = ["-u", office.lab.user, "--private-key", office.key]
    return folder, [need("ansible-playbook"), "-v", "-i", "app.internal,", *login, "play.yml"]


@pytest.mark.parametrize("tool", [packer, ansible])
def test_packer_and_ansible_work(office, tool):
    folder, command = tool(office)
    output, tunnels = succeeds(office, folder, *office.via, *CAPTURE, "--", *command)
    assert "remote-under-way" in output
    assert {target for _, target, _ in tunnels} == {"app.internal:22"}


@pytest.mark.slow
@pytest.mark.parametrize("tool", [packer, ansible])
def test_packer_and_ansible_fail_in_time_on_a_silent_link(office, tool):
    folder, command = tool(office)
    fails_in_time(office, folder, "bastion_silent", *office.via, *CAPTURE, "--", *command)


def test_curl_git_and_the_postgresql_provider_use_the_proxy_and_other_hosts_are_direct(office, query):
    site = office.project({"hello": "hello\n"})
    git = f"{need('git')} -c safe.directory='*' -c user.name=test -c user.email=test@example.test"
    make = f"{git} init -q work && {git} -C work commit -q --allow-empty -m first"
    publish = f"{git} clone -q --bare work repo.git && {git} -C repo.git update-server-info"
    office.as_user(["sh", "-c", f"{make} && {publish}"], cwd=site, check=True)
    inside, outside = (office.web(host, site, None) for host in (office.target.host, office.public.host))
    folder = initialised(office, "terraform", {"main.tf": database("three")})
    curl, page = f"{need('curl')} -fsS", f"{inside.port}/hello"
    script = f"""
        {curl} http://app.internal:{page} http://www.example.test:{outside.port}/hello
        {curl} --proxytunnel http://{inside.address}:{page}
        {curl} --proxy "$ALL_PROXY" http://app.internal:{page} http://{outside.address}:{outside.port}/hello
        {git} clone -q http://app.internal:{inside.port}/repo.git && {git} -C repo log --format=%s
        {need("terraform")} {" ".join(APPLY)} >/dev/null
    """
    output, tunnels = succeeds(office, folder, *office.via, "--proxy", CAPTURE[1], "--", "sh", "-ec", script)
    assert output == "hello\n" * 5 + "first\n" and outside.accepted == 2
    assert query("select rolname from pg_roles where rolname = 'three'") == "three"
    assert {target for _, target, _ in tunnels} == {
        f"app.internal:{inside.port}",
        f"{inside.address}:{inside.port}",
        "db.internal:5432",
    }


def test_a_cut_download_never_exits_0_though_only_its_end_would_show_its_length(office):
    def endless(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.0 200 OK\r\n\r\nthe start")
        sock.recv(1)

    url = f"http://app.internal:{office.lab.server(endless, office.target.host).port}/"
    ways = {
        "plain": "",
        "old": "-0",
        "connect": "-p",
        "socks": '-x "$ALL_PROXY"',
        "captured": "--noproxy '*'",
    }
    script = "".join(f"({need('curl')} -sN {how} -o {way} {url}; echo $?) & " for way, how in ways.items())
    folder = office.project({})
    options = [*office.via, *CAPTURE, "--proxy", CAPTURE[1]]
    run = office.run(*options, "--", "sh", "-c", f"{script} wait", cwd=folder, wait=False, **PIPES)
    wait_for(lambda: [path.read_text() for path in folder.iterdir()] == ["the start"] * len(ways), 30)
    office.network.link.reset()
    statuses, said = run.communicate(timeout=20)
    assert statuses.split() == ["56"] * len(ways)  # curl's "failure in receiving network data".
    assert f"{len(ways)} tunnels: {len(ways)} cut" in said


def test_the_example_works_as_its_readme_says(lab):
    need("sshd")
    shutil.copytree(
        ROOT / "examples", lab.dir / "examples", ignore=shutil.ignore_patterns(".*", "*.tfstate*")
    )
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "examples/capture/README.md").read_text()))
    jumpd = lab.jumpd(start=False)
    env = jumpd.env | {
        "CHECKPOINT_DISABLE": "1",
        "PATH": f"{Path(need('terraform')).parent}:{jumpd.env['PATH']}",
    }
    env |= {f"TF_CLI_ARGS_{command}": "-auto-approve -no-color" for command in ("apply", "destroy")}
    done = lab.local.run(["sh", "-ec", script], cwd=lab.dir, env=env, timeout=120, check=True)
    assert "(remote-exec): hello from app" in done.stdout
    assert "jumpd: 1 tunnel, no network fault seen" in done.stderr
    wait_for(lambda: not lab.local.processes.pids(), what="both sshds to end")
