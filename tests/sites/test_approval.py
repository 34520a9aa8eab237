"""A site decides which apps run on its node, and when."""

import hashlib
import shutil

import pytest

from harness import Exit, wait_until
from sites.hospital import Site, worked

RAN = {"ran": "Path(os.environ['UMBEL_RUN_DIR'], 'ran').touch()"}


def has_run(site):
    return bool(list(site.own("runs").rglob("ran")) or site.audit("run", "message"))


def waiting_app(site):
    def found():
        return [app for app in site.call("--format", "json").json()["apps"] if app["waiting"]]

    (app,) = wait_until(found, "an app that waits")
    return app


def make_key(sandbox, name):
    command = [shutil.which("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", name]
    sandbox.run("ssh-keygen", command).expect(0)
    return sandbox.path / name


def test_a_new_app_waits_until_a_person_has_approved_its_hash(federation):
    site, admin = Site(federation, "north", 'approval = "manual"').start(), federation.admin
    first = federation.app(files={"written/rate.py": "RATE = 1\n"})
    run = federation.submit(site, RAN, "--wait-for-nodes", "1s", app=first)
    app = waiting_app(site)
    assert app["hash"] == hashlib.sha256(first.read_bytes()).hexdigest()
    assert [(it["run"], it["submitter"]) for it in app["waiting"]] == [(run, "lab-a")]
    assert f"{app['hash'][:16]}  umbel/written  1.0.0    waiting" in site.call().stdout
    assert "=== written/rate.py\n    1  RATE = 1" in site.call("show", app["hash"][:8]).stdout
    admin.call("wait", run, "--timeout", "3").expect(Exit.TIMED_OUT)
    why = admin.call("why", run).stdout
    assert "north" in why
    assert "decide" in why
    assert not has_run(site)

    site.call("approve", app["hash"][:16])
    assert worked(federation.outcomes(run)) == ["ran"]
    assert not admin.wait(run)["short"]
    # The approval outlasts the node, and holds for the app's later runs.
    site.node.terminate()
    assert worked(federation.attempt(site.start(), RAN, app=first)) == ["ran"]

    run = federation.submit(site, RAN, app=federation.app(files={"written/rate.py": "RATE = 2\n"}))
    changed = waiting_app(site)["hash"]
    difference = site.call("diff", changed).stdout
    assert f"Changes since {app['hash'][:16]}" in difference
    assert difference.endswith("=== written/rate.py\n@@ -1 +1 @@\n-RATE = 1\n+RATE = 2\n")
    site.call("refuse", changed, "--reason", "not in the protocol")
    assert "not in the protocol" in admin.wait(run, Exit.FAILED)["details"]
    assert [entry["approval"] for entry in site.audit("run")] == ["approved"] * 2
    assert [entry["hash"] for entry in site.audit("refused", "refusal")] == [changed] * 2


def test_a_signed_app_needs_no_approval(sandbox, federation):
    key, stranger = make_key(sandbox, "lab-a"), make_key(sandbox, "stranger")
    site = Site(federation, "north", f'approval = "signed"\nsigners = ["{key}.pub"]').start()
    for flags in ([], ["--sign", stranger]):
        run = federation.submit(site, RAN, *flags)
        assert "`signers`" in federation.admin.wait(run, Exit.FAILED)["details"]
    assert not has_run(site)

    assert worked(federation.outcomes(federation.submit(site, RAN, "--sign", key))) == ["ran"]
    assert site.audit("run")[0]["approval"].startswith("signed by SHA256:")
    other = federation.submit(site, RAN, app=federation.app(files={"more.py": ""}))
    federation.admin.wait(other, Exit.FAILED)


def test_only_listed_accounts_may_submit(federation):
    site = Site(federation, "north", 'submitters = ["lab-a"]').start()
    run = federation.submit(site, RAN, account="lab-b")
    details = federation.admin.wait(run, Exit.FAILED)["details"]
    assert '"lab-b" is not among its policy\'s `submitters`' in details
    assert not has_run(site)
    assert not list(site.own("apps").glob("*"))
    assert worked(federation.attempt(site, RAN)) == ["ran"]


def test_a_refusal_holds_whatever_the_server_sends(federation):
    # Such a node tells the server nothing beforehand, so the server goes on sending.
    site = Site(federation, "north", 'write = ["gate"]')
    (site.folder / "gate").mkdir()
    site.start()
    waiting = "[time.sleep(0.05) for _ in iter(Path('gate/open').exists, True)]"
    run = federation.submit(site, {"held": waiting, **RAN})
    site.node.wait_for(lambda: site.audit("message"), "the message")
    site.call("refuse", site.audit("run")[0]["hash"], "--reason", "second thoughts")
    (site.folder / "gate/open").touch()

    for outcome in federation.outcomes(run).values():
        assert "the site refuses the run: second thoughts" in outcome["reason"]
    assert len(site.audit("message")) == 1
    assert not list(site.own("runs").rglob("ran"))
    assert federation.admin.runs()[run]["short"]


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--runner", "stock"], marks=pytest.mark.full)], ids=["own", "stock"]
)
def test_a_site_pauses_and_resumes_itself_in_the_middle_of_a_run(sandbox, federation, flags):
    site, admin, gate = Site(federation, "north"), federation.admin, sandbox.dir("north/gate")
    site.start(*flags)
    held = "Path('gate/in').touch(), [time.sleep(0.05) for _ in iter(Path('gate/go').exists, True)]"
    run = federation.submit(site, {"held": held, "next": "Path('gate/next').touch()"})
    site.node.wait_for((gate / "in").exists, "the first message")
    site.call("pause", "--reason", "night shift")
    wait_until(lambda: "night shift" in admin.call("why", "north").stdout, "the server to hear")
    (gate / "go").touch()
    wait_until(lambda: "night shift" in admin.call("why", run).stdout, "the run to wait")
    admin.call("wait", run, "--timeout", "2").expect(Exit.TIMED_OUT)
    assert not (gate / "next").exists()

    site.call("resume")
    assert worked(federation.outcomes(run)) == ["held", "next"]
    assert not admin.wait(run)["short"]


def test_mistaken_words_are_named(sandbox, federation):
    site = Site(federation, "north")
    assert "no node has run in" in site.call(status=Exit.USAGE).stderr
    site.start()
    assert "at least 8 digits" in site.call("approve", "abc", status=Exit.USAGE).stderr
    assert "no app's hash" in site.call("show", "../../key", status=Exit.USAGE).stderr
    shutil.copy(site.own("key"), site.own("key").with_name("south.key"))
    assert "north, south; choose one with --name" in site.call(status=Exit.USAGE).stderr
    assert site.call("--name", "north").stdout == "no app waits\n"
