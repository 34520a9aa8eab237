"""A ServerApp's files come back by `umbel pull`, and by the link that `flwr pull` prints."""

import io
import os
import re
import ssl
import tarfile

import httpx
import pytest

from harness import SCRIPTED, Cluster, Exit, Server, Umbel, report_in, wait_until
from harness.wire import Refused, Wire, WireControl, WireNode, WireRun
from security.server import SecureServer
from storage.props import FILES, SCRIBE, files_in, pulled, write_files
from survival.props import GRPC_RELEASE, HTTP_RELEASE


def download(link, **options):
    return httpx.get(link, trust_env=False, **options)


def files_behind(link, run, **options):
    content = download(link, **options).raise_for_status().content
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert all(member.name.startswith(f"{run}/") for member in archive)
        return {m.name.removeprefix(f"{run}/"): archive.extractfile(m).read() for m in archive}


def add_links(sandbox, folder):
    secrets = write_files(sandbox.dir("secrets"), {"key": b"not an output"})
    (folder / "file-link").symlink_to(secrets / "key")
    (folder / "folder-link").symlink_to(secrets)


@pytest.fixture
def finished(sandbox):
    """A run whose folder the test has filled."""
    played = WireRun(sandbox, HTTP_RELEASE)
    played.app.finish()
    played.folder = write_files(played.server.dir / f"outputs/{played.id}")
    return played


def test_what_a_server_app_writes_can_be_pulled_by_both_commands(sandbox, release):
    cluster, source = Cluster(sandbox, release, nodes=0), write_files(sandbox.dir("source"))
    add_links(sandbox, source)
    run = cluster.submit(SCRIBE, source=source)
    cluster.umbel.wait(run)
    cluster.umbel.wait_for_log(run, f"wrote to {cluster.server.dir}/umbel.lineages/{run}/{run};")

    pull = cluster.umbel.call("pull", run).expect(0)
    assert files_in(sandbox.path / run) == FILES
    assert re.findall(r"left out (\S+):", pull.stderr) == ["file-link", "folder-link"]
    assert "\x1b" not in pull.output

    link = re.search(r"downloaded from: (\S+)", cluster.flwr.pull(run).expect(0).stdout)[1]
    assert link.startswith(f"http://{cluster.server.address}/")
    assert files_behind(link, run) == FILES

    cluster.server.stop()
    assert pulled(sandbox, cluster.umbel, run) == FILES


def test_a_campaign_can_make_the_folder_the_working_directory(sandbox):
    server = Server(sandbox, GRPC_RELEASE).start()
    umbel = Umbel(sandbox, server.dir, GRPC_RELEASE)
    WireNode(Wire(sandbox, GRPC_RELEASE, server.address)).join()
    (sandbox.path / "mia.toml").write_text(f'name = "mia"\napp = "{SCRIPTED}"\npolicy.chdir = true')
    umbel.call("campaign", "run", "mia.toml").expect(0)
    (run,) = umbel.runs()
    report = wait_until(lambda: report_in(umbel.logs(run)), "the app's report")
    assert report["cwd"] == f"{server.dir}/outputs/{run}"


def test_only_regular_files_inside_the_folder_are_sent(sandbox, finished):
    add_links(sandbox, finished.folder)
    os.mkfifo(finished.folder / "pipe")
    report = finished.umbel.json("pull", finished.id)
    assert report["left_out"] == ["file-link", "folder-link", "pipe"]
    assert {"name": "final_model.pt", "bytes": 768_000} in report["files"]
    assert files_in(sandbox.path / str(finished.id)) == FILES

    finished.folder.rename(sandbox.path / "elsewhere")
    finished.folder.symlink_to(sandbox.path / "elsewhere")
    pull = finished.umbel.call("pull", finished.id, "--to", "again").expect(Exit.FAILED)
    assert "has no outputs" in pull.stderr
    assert not (sandbox.path / "again").exists()


def test_pull_replaces_nothing_and_follows_no_link_at_home(sandbox, finished):
    home = write_files(sandbox.dir("home"), {"notes": b"mine", "final_model.pt": b"mine too"})
    before = files_in(home)

    def pull():
        return finished.umbel.call("pull", finished.id, "--to", home)

    assert '"final_model.pt" already' in pull().expect(Exit.FAILED).stderr
    assert files_in(home) == before

    (home / "final_model.pt").unlink()
    (home / "rounds").symlink_to(sandbox.dir("beyond"))
    assert '"rounds" already' in pull().expect(Exit.FAILED).stderr
    assert files_in(sandbox.dir("beyond")) == {}

    (home / "rounds").unlink()
    pull().expect(0)
    assert files_in(home) == FILES | {"notes": b"mine"}


def test_pull_looks_into_the_directories_of_campaigns(sandbox):
    write_files(sandbox.dir("state/campaigns/first/outputs/1"), {"model": b"first"})
    write_files(sandbox.dir("state/campaigns/second/outputs/2"), {"model": b"second"})
    assert pulled(sandbox, Umbel(sandbox, sandbox.path / "state"), 2) == {"model": b"second"}


def test_a_run_that_is_unknown_or_has_no_outputs(sandbox):
    played = WireRun(sandbox, GRPC_RELEASE)
    assert "no run 5" in played.umbel.call("pull", 5).expect(Exit.USAGE).stderr
    assert "has not ended" in played.umbel.call("pull", played.id).expect(Exit.FAILED).stderr
    with pytest.raises(Refused, match="has no outputs"):
        played.control.call("PullArtifacts", run_id=played.id)


def test_outputs_are_for_their_owner_and_a_link_for_its_own_run(sandbox, release):
    server = SecureServer(sandbox, None, "--isolation", "process").start()
    owner, other = (server.token(name, "--role", "submitter") for name in ("owner", "other"))
    run, others_run = (server.control(release, token).start_run() for token in (owner, other))
    for each in (run, others_run):
        write_files(server.dir / f"outputs/{each}")

    with pytest.raises(Refused, match=r"PERMISSION_DENIED.*not yours"):
        server.control(release, other).call("PullArtifacts", run_id=run)
    assert "not yours" in server.umbel_with(other, "pull", run).expect(Exit.FAILED).stderr
    server.umbel_with(owner, "pull", run).expect(0)
    assert pulled(sandbox, server.umbel, run) == FILES

    link = server.control(release, owner).call("PullArtifacts", run_id=run).url
    assert link.startswith(f"https://{server.address}/")
    trust = ssl.create_default_context(cafile=server.ca)
    assert files_behind(link, run, verify=trust) == FILES
    for wrong in (link.replace(f"/{run}.", f"/{others_run}."), link.rsplit("/", 1)[0]):
        assert download(wrong, verify=trust).status_code == 403


def test_a_link_starts_with_the_public_url(sandbox):
    public = "https://umbel.example.org"
    played = WireRun(sandbox, HTTP_RELEASE, "--public-url", public)
    write_files(played.server.dir / f"outputs/{played.id}")
    link = played.control.call("PullArtifacts", run_id=played.id).url
    assert link.startswith(f"{public}/outputs/")
    assert files_behind(link.replace(public, f"http://{played.server.address}"), played.id) == FILES


@pytest.mark.s3
def test_outputs_move_to_the_bucket_after_an_outage_and_a_restart(sandbox, bucket):
    # Three parts of an upload.
    files = FILES | {"large": os.urandom(17 << 20)}
    source = write_files(sandbox.dir("source"), files)
    add_links(sandbox, source)
    server = Server(sandbox, GRPC_RELEASE, env=bucket.env).start()
    umbel = Umbel(sandbox, server.dir, GRPC_RELEASE)
    with bucket.stopped():
        run = umbel.submit(SCRIBE, source=source)
        umbel.wait(run)
        server.process.wait_for_output(f"cannot store the outputs of run {run}")
        assert "S3 secret: False" in umbel.logs(run)
        server.kill()
    server.start()

    folder = server.dir / f"outputs/{run}"
    wait_until(lambda: len(list(folder.iterdir())) == 2, "only the links to be left on the disk")
    assert bucket.get(f"state/outputs/{run}/large") == files["large"]
    # Whoever can write to the bucket cannot make a pull write elsewhere.
    bucket.put(f"state/outputs/{run}/%2E%2E/escaped", b"no")
    assert pulled(sandbox, umbel, run) == files
    control = WireControl(Wire(sandbox, GRPC_RELEASE, server.address))
    assert files_behind(control.call("PullArtifacts", run_id=int(run)).url, run) == files

    server.stop()
    assert "needs --s3-endpoint" in umbel.call("pull", run).expect(Exit.USAGE).stderr
    assert pulled(sandbox, umbel, run, *bucket.access_flags) == files
