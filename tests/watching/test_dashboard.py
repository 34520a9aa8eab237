"""The dashboard and the report, in headless Chromium."""

import csv
import json

import pytest
from playwright.sync_api import expect

from campaigns.played import Site, metrics
from harness import RELEASES, SEEDED, UMBEL, Cluster, Gate, Server, wait_until
from security.server import SecureServer
from simulation.apps import describing

pytestmark = pytest.mark.browser
MARKUP = "</script><img src=x onerror=alert(1)>"


def region(page, name):
    return page.get_by_role("region", name=name)


def column(page, name):
    table = region(page, "Results")
    at = table.locator("th").all_inner_texts().index(name)
    return table.locator(f"td:nth-child({at + 1})")


def test_a_real_campaigns_stalled_node_is_found_with_its_reason_and_the_curves(sandbox, page):
    # A native node would recover at once.
    cluster, gate = Cluster(sandbox, RELEASES[0], runner="stock"), Gate(sandbox)
    server, umbel = cluster.server, cluster.umbel
    file = sandbox.path / "watched.toml"
    file.write_text(
        f'name = "watched"\napp = "{cluster.flwr.build(SEEDED)}"\n'
        f"[[runs]]\nseed = 1\n[[runs]]\nseed = 2\ngate = {json.dumps(str(gate.path))}\n"
        "[policy]\nrequire-all-nodes = false"
    )
    gate.hold(2, 0)
    page.goto(umbel.call("dashboard").expect(0).stdout)
    expect(page.get_by_text("Nothing needs attention")).to_be_visible()
    umbel.call("campaign", "run", file, "--detach").expect(0)
    expect(region(page, "Campaigns")).to_contain_text("1 of 2")
    gate.wait_for(2, 0)
    run = next(iter(umbel.runs()))
    wait_until(
        lambda: any(row["round"] == 2 for row in umbel.json("metrics", run)),
        "the other node's reply",
    )

    # The deadline comes only now, so that it cannot strike a node that is merely slow.
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    server.flags += ["--answer-timeout", "1s"]
    server.start()
    stalled = region(page, "Needs attention").get_by_role("link", name="has been stalled")
    expect(stalled).to_be_visible()
    (node,) = (node for node in umbel.nodes().values() if node["state"] == "stalled")
    expect(stalled).to_contain_text(node["reason"])
    stalled.click()
    expect(page.locator(".facts")).to_contain_text(node["id"])

    page.get_by_role("link", name="Nodes", exact=True).click()
    first = page.locator("tbody tr").first
    for text in ("stalled", node["reason"], "1.22 or older", "1 drop"):
        expect(first).to_contain_text(text)

    page.goto(f"http://{server.address}/#/campaigns/watched?over=%23")
    curves = page.get_by_role("img", name="train.drift by round").locator(".curve")
    expect(curves).to_have_count(2)
    expect(column(page, "Status")).to_have_text(["completed", "completed"])
    expect(region(page, "Results")).to_contain_text(node["id"])
    page.locator(f'a[title="{run}"]').click()
    slowest = region(page, "Rounds").locator(".lane").nth(1)
    expect(slowest.get_by_role("link")).to_have_attribute("title", node["id"])
    expect(slowest.locator("[data-phase=error]")).to_have_count(1)
    expect(region(page, "Log")).to_contain_text("[ROUND 2/2]")


def test_a_group_is_one_row(sandbox, page):
    cluster = Cluster(sandbox, RELEASES[0], nodes=0)
    command = [UMBEL, "node", "--name", "group", "--dir", cluster.server.dir, "--virtual", 6]
    sandbox.start("group", command, release=RELEASES[0])
    cluster.umbel.wait_for_ready_nodes(1)
    page.goto(cluster.umbel.call("dashboard").expect(0).stdout)
    page.get_by_role("link", name="Nodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody tr")).to_contain_text("6 virtual nodes: 6 ready")


def test_a_simulations_nodes_have_a_timeline(sandbox, page):
    cluster, gate = Cluster(sandbox, RELEASES[0], nodes=0), Gate(sandbox)
    gate.hold(2, 5)
    run = cluster.umbel.json("run", describing(sandbox, gate), "--simulate", 6)["id"]
    gate.wait_for(2, 5)
    page.goto(f"http://{cluster.server.address}/#/runs/{run}")
    expect(region(page, "Rounds")).to_contain_text("virtual:5")


@pytest.fixture
def site(sandbox):
    """Two runs have ended, and the third is going. Whatever a user can name holds markup."""
    site = Site(sandbox)
    site.submit(f'[sweep]\nnote = ["{MARKUP}", "b", "c"]')
    for number, loss in enumerate([5.0, 10.0, 2.0], 1):
        site.going = app = site.app(number)
        site.exchange(app, site.nodes[0], metrics(loss=loss, **{MARKUP: 1.0}), group_id="1")
        app.log(f"{MARKUP}\n")
        if number < 3:
            app.finish()
    return site


def check_campaign_page(page):
    expect(column(page, "note")).to_have_text([MARKUP, "b", "c"])
    expect(region(page, "Curves")).to_contain_text(f"train.{MARKUP}")
    expect(page.get_by_role("img", name="train.loss by round").locator(".curve")).to_have_count(3)
    for order in (["2", "5", "10"], ["10", "5", "2"]):
        region(page, "Results").get_by_role("link", name="train.loss").press("Enter")
        expect(column(page, "train.loss")).to_have_text([f"{mean} *" for mean in order])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with download.value.path().open() as file:
        assert [row["train.loss"] for row in csv.DictReader(file)] == ["5.0", "10.0", "2.0"]
    expect(page.locator("img")).to_have_count(0)


def test_under_a_prefix_pages_sort_download_update_and_keep_text_as_text(site, page):
    origin = f"http://{site.server.address}"

    def proxy(route):
        assert route.request.url.startswith(f"{origin}/fl/umbel")
        route.fulfill(response=route.fetch(url=route.request.url.replace("/fl/umbel", "")))

    site.going.finish()
    page.route(f"{origin}/**", proxy)
    page.goto(f"{origin}/fl/umbel#/campaigns/mia")
    expect(page.get_by_text("3 of 3 runs completed")).to_be_visible()
    check_campaign_page(page)
    page.unroute_all(behavior="wait")


def test_a_runs_page_follows_its_log_and_offers_its_outputs(site, page):
    run = site.going.run
    page.goto(f"http://{site.server.address}/#/runs/{run}")
    expect(region(page, "Log")).to_contain_text(MARKUP)
    (site.sandbox.dir(f"server-state/outputs/{run}") / "<b>.txt").write_text("model")
    site.going.log("one more line\n")
    site.going.finish()
    expect(region(page, "Log")).to_contain_text("one more line")
    expect(region(page, "Outputs")).to_contain_text("<b>.txt")
    assert region(page, "Log").inner_text().count(MARKUP) == 1
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all").click()
    assert b"<b>.txt" in download.value.path().read_bytes()

    page.goto(f"http://{site.server.address}/#/runs/7")
    expect(page.get_by_role("alert")).to_contain_text("7")


def test_a_report_needs_no_server_and_no_other_file(site, page):
    site.going.finish()
    site.server.stop()
    site.lab.campaign("report", "--output", "report.html").expect(0)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((site.lab.path / "report.html").as_uri())
    check_campaign_page(page)
    assert [url for url in requests if not url.startswith("blob:")] == [page.url.split("#")[0]]


def test_empty_pages_say_what_to_do(sandbox, page):
    page.goto(f"http://{Server(sandbox, None).start().address}")
    for name, advice in {
        "Nodes": "flower-supernode",
        "Runs": "umbel run APP",
        "Campaigns": "umbel campaign run",
    }.items():
        page.get_by_role("link", name=name, exact=True).press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        expect(page.locator(".empty")).to_contain_text(advice)


def test_with_accounts_it_takes_a_token_or_the_link(sandbox, page):
    server = SecureServer(sandbox, None).start()
    page.goto(f"https://{server.address}")
    page.get_by_label("Token").fill("umbel_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    page.get_by_label("Token").fill(server.token("reader", "--role", "viewer"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")

    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    page.goto(server.umbel.call("dashboard").expect(0).stdout)
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    assert "token" not in page.url
