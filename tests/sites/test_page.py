"""docs/hospitals.md, followed command by command. Each host is a network namespace.

A site has a link only to its proxy's host, and only that has a link to the hub.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness import RELEASES, ROOT, UMBEL, Release, wait_until

PAGE = (ROOT / "docs/hospitals.md").read_text()
SERVE, TOKENS, INSTALL, NODE, SUBMIT, APPROVE, RESULT, AUDIT = re.findall(
    r"```sh\n(.*?)```", PAGE, re.S
)
(POLICY,) = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
PROXY = "http://USER:PASSWORD@proxy.example.org:3128"
TOOLS = f"{UMBEL.parent}:/usr/sbin:{os.defpath}"
PATIENCE = 1800
# Kept between runs of this test, since it has 350 MB.
MODELS = ROOT / "target/huggingface"

# Computes the last round's held-out loss anew, from the pulled adapter and the sites' text.
CHECK = """
import json, sys, numpy as np, torch
from lora.model import load, loss_on, read_blocks

blocks = torch.cat([read_blocks(path)[1] for path in sys.argv[2:]])
with torch.no_grad():
    models = [load(4, 0, adapter).eval() for adapter in ({}, np.load(sys.argv[1]))]
    print(json.dumps([loss_on(model, blocks).item() for model in models]))
"""


class Host:
    def __init__(self, sandbox, name, release):
        self.sandbox, self.name, self.folder = sandbox, name, sandbox.dir(name)
        self.env = {"PATH": f"{release.bin}:{TOOLS}", "HOME": str(self.folder)}
        script = "ip link set lo up; echo up; exec sleep infinity"
        self._holder = sandbox.start(name, ["unshare", "-n", "sh", "-c", script], env=self.env)
        self._holder.wait_for_output("up")

    def start(self, script):
        command = ["nsenter", "-n", "-t", self._holder.pid, "bash", "-euo", "pipefail", "-c"]
        return self.sandbox.start(self.name, [*command, script], cwd=self.folder, env=self.env)

    def run(self, script):
        return self.start(script).expect(0, PATIENCE).stdout

    def link(self, other, network):
        """This host gets the address .1 in the network, and the other .2."""
        name = f"to{network}"
        self.run(f"ip link add {name} type veth peer name {name} netns {other._holder.pid}")
        for host, end in ((self, 1), (other, 2)):
            host.run(f"ip address add 10.0.{network}.{end}/24 dev {name}; ip link set {name} up")


def behind_a_proxy(hub, name, release, number):
    """Return the host, and its proxy's URL and process."""
    gateway, host = (Host(hub.sandbox, it, release) for it in (f"{name}-proxy", name))
    hub.link(gateway, number)
    gateway.link(host, 100 + number)
    proxy = gateway.start(
        f"{sys.executable} {ROOT}/tests/harness/connect_proxy.py --host 10.0.{100 + number}.1"
        f" --port 3128 --credentials {name}:secret --route fl.example.org:8000=10.0.{number}.1:8000"
    )
    proxy.wait_for_output("listening")
    shutil.copy(hub.folder / ".umbel/tls/ca.pem", host.folder)
    return host, f"http://{name}:secret@10.0.{100 + number}.1:3128", proxy


@pytest.mark.slow
@pytest.mark.root
def test_the_page_leads_to_a_fine_tuned_model(sandbox):
    plain = RELEASES[-1]
    pip, download = INSTALL.splitlines()
    libraries = Release("+".join([str(plain), *pip.split()[3:]])).installed()
    with_network = os.environ | {"PATH": f"{libraries.bin}:{TOOLS}", "HF_HOME": str(MODELS)}
    subprocess.run(["bash", "-c", download], env=with_network, check=True)

    hub = Host(sandbox, "hub", plain)
    hub.start(SERVE).wait_for((hub.folder / ".umbel/server.json").exists, "the server")
    hub.run(TOKENS)
    sites, proxies = [], []
    for number, (name, topic) in enumerate({"north": "json", "south": "shlex"}.items(), 1):
        site, url, proxy = behind_a_proxy(hub, name, libraries, number)
        shutil.copy(hub.folder / "join.token", site.folder)
        (site.folder / "site.toml").write_text(POLICY)
        site.run(f"mkdir data .cache; ln -s {MODELS} .cache/huggingface")
        site.run(f"python -m pydoc {topic} > notes; head -c 4000 notes > data/notes.txt")
        node = site.start(NODE.replace(PROXY, url).replace("north", name))
        node.wait_for_output("has joined the server")
        sites.append(site)
        proxies.append(proxy)

    lab, url, _ = behind_a_proxy(hub, "lab", plain, 3)
    lab.env["https_proxy"] = url
    shutil.copy(hub.folder / "lab-a.token", lab.folder)
    shutil.copytree(ROOT / "examples/lora", lab.folder / "lora")
    lab.run(f"{SUBMIT}declare -p hub run > shell")
    wait_until(
        lambda: re.search("north.*south", lab.run(". ./shell; umbel why $run $hub"), re.S),
        "both sites to be named",
    )
    for site in sites:
        listed = re.compile(r"(\w+) +umbel/lora").search
        row = wait_until(lambda it=site, find=listed: find(it.run("umbel site")), "the app")
        assert "def train(" in site.run(APPROVE.replace("HASH", row[1]))

    lab.run(f". ./shell\n{RESULT}")
    run = json.loads(lab.run(". ./shell; umbel wait $run $hub --format json"))
    assert not run["short"]
    assert not run["absent"]
    for site, proxy in zip(sites, proxies, strict=True):
        assert len(re.findall(r"out train\*, round \d\*, 30\d\.\d kB", site.run(AUDIT))) == 3
        assert "fl.example.org:8000 200" in proxy.stdout

    (adapter,) = lab.folder.rglob("adapter.npz")
    texts = [site.folder / "data/notes.txt" for site in sites]
    command = [libraries.bin / "python", "-c", CHECK, adapter, *texts]
    env = {"HF_HOME": str(MODELS), "HF_HUB_OFFLINE": "1"}
    before, after = sandbox.run("check", command, cwd=lab.folder / "lora", env=env).expect(0).json()
    figures = json.loads(lab.run(". ./shell; umbel metrics $run $hub --format json"))
    assert after < before - 0.05
    own = [row for row in figures if row["node"] is None and row["type"] == "evaluate"]
    assert [row["round"] for row in own] == [1, 2, 3]
    assert own[-1]["values"]["loss"] == pytest.approx(after, abs=1e-5)
