"""A halved search on simulated devices, in headless Chromium."""

import math
import re
import statistics
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from harness import write_app
from studies.bowl import Bowl
from watching.test_campaign_page import SVG, values_at
from watching.test_dashboard import MARKUP, column, region

pytestmark = pytest.mark.browser
CLIENT = """
@client.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "m": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""
SERVER = """
from flwr.serverapp.strategy import FedAvg

@server.main()
def main(grid, context):
    config = context.run_config
    def evaluate(number, arrays):
        loss = np.log10(config["lr"]) + 9 * config["scale"] + config["seed"] - number
        return MetricRecord({"loss": float(loss)})
    first = ArrayRecord([np.zeros(1000)])
    FedAvg(fraction_evaluate=0).start(grid, first, 3, timeout=7200, evaluate_fn=evaluate)
"""
STUDY = f"""
seeds = 2
policy.concurrency = 2
sweep.scale = [1, 2]
[search]
trials = 2
objective = "min:server.loss"
space.lr = "choice(0.001, 0.1)"
space.note = "choice('{MARKUP}')"
halving = {{ first = 1, factor = 2 }}
"""
SIMULATION = """
[simulation]
num-supernodes = 3
client-resources-num-cpus = 1
devices = "devices.csv"
"""
# The last node never replies, so each round lasts as long as the timeout of two hours.
DEVICES = "partition,seconds-per-message,dropout\n0,600,0\n1,1200,0\n2,1800,1\n"


def loss(lr, scale, number):
    return statistics.mean(math.log10(lr) + 9 * scale + seed - number for seed in (1, 2))


def reader(chart, selector, attribute, *, shift=0, scale=float):
    """Turns a coordinate into a value, by the first and the last label of an axis."""
    first, *_, last = chart.locator(selector).all()
    start, end = (float(tick.get_attribute(attribute)) - shift for tick in (first, last))
    low, high = (scale(float(tick.text_content())) for tick in (first, last))
    return lambda at: low + (float(at) - start) * (high - low) / (end - start)


def dots(chart, fate):
    """The logarithm of the key and the objective, of each dot in turn."""
    x, y = reader(chart, ".x-tick", "x", scale=math.log10), reader(chart, ".tick", "y", shift=4)
    circles = chart.locator(f"circle.{fate}").all()
    pairs = [(x(dot.get_attribute("cx")), y(dot.get_attribute("cy"))) for dot in circles]
    return [number for pair in sorted(pairs) for number in pair]


def places(chart):
    x, paths = reader(chart, ".x-tick", "x"), chart.locator(".curve").all()
    return [[x(at) for at in re.findall(r"[ML]([\d.]+)", it.get_attribute("d"))] for it in paths]


def near(values):
    return pytest.approx(values, abs=0.03)


def expect_study(page):
    expect(page.locator("main")).to_contain_text("4 of 8 runs completed · 4 pruned")
    expect(region(page, "Failed and stopped runs")).to_have_count(0)
    search = page.get_by_role("img", name="server.loss by lr")
    assert dots(search, "completed") == near([-3, loss(0.001, 1, 3), -3, loss(0.001, 2, 3)])
    assert dots(search, "pruned") == near([-1, loss(0.1, 1, 1), -1, loss(0.1, 2, 1)])
    assert len({dot.get_attribute("stroke") for dot in search.locator(".pruned").all()}) == 2
    notes = page.get_by_role("img", name="server.loss by note").locator(".x-tick")
    expect(notes).to_have_text([MARKUP])

    expect(region(page, "Curves").locator("figcaption > span")).to_have_text(["server.loss"])
    page.get_by_role("link", name="simulated time").click()
    chart = page.get_by_role("img", name="server.loss by simulated time")
    expect(chart.locator(".curve")).to_have_count(6)
    assert places(chart) == [near([0, 2])] * 4 + [near([0, 2, 4, 6])] * 2
    means = [near([loss(0.001, scale, number) for number in range(4)]) for scale in (1, 2)]
    assert values_at(chart, ".curve")[4:] == means
    with page.expect_download() as download:
        page.get_by_role("button", name="Save server.loss as SVG").click()
    texts = {text.text for text in ElementTree.parse(download.value.path()).iter(f"{SVG}text")}
    assert {"simulated time (h)", "scale=1 (pruned runs)"} <= texts

    region(page, "Show").get_by_role("link", name="completed").click()
    expect(column(page, "Status")).to_have_text(["completed"] * 4)
    expect(chart.locator(".curve")).to_have_count(2)
    expect(page.locator("img")).to_have_count(0)


def test_a_search_shows_its_objective_and_its_curves_over_simulated_time(sandbox, page):
    study = Bowl(sandbox)
    config = {"lr": 1.0, "scale": 1, "seed": 0, "note": ""}
    study.app = write_app(sandbox, CLIENT, SERVER, config=config)
    (study.path / "devices.csv").write_text(DEVICES)
    study.write(STUDY, simulation=SIMULATION).run()
    study.umbel("campaign", "report", "c.toml").expect(0)
    page.goto((study.path / "c.html").as_uri())
    expect_study(page)

    command = study.start("dashboard", "c")
    command.wait_for(lambda: command.stdout.endswith("\n"), "its link")
    page.goto(command.stdout)
    expect_study(page)

    # This attempt was resumed after round 1. The last reply comes 20 minutes into round 3.
    column(page, "Run").first.get_by_role("link").click()
    rounds = region(page, "Rounds")
    expect(rounds.locator(".mark")).to_have_text(["2", "3"])
    expect(rounds).to_contain_text("over 2 h 20 min of simulated time")
    expect(rounds.locator(".track [data-phase=dropout]")).to_have_count(2)
    expect(rounds.locator(".track [data-phase=error]")).to_have_count(0)
    page.get_by_role("link", name="bytes").click()
    chart = page.get_by_role("img", name="server.loss by bytes")
    expect(chart).to_contain_text("bytes sent and received (kB)")
    # In each round, three nodes get a model of 8 kB and two send it back.
    assert places(chart) == [pytest.approx([0, 40, 80, 120], rel=0.1, abs=0.1)]
