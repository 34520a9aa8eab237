"""How the runner tells one training from the next. This part of it needs no flwr."""

import json
import threading

import pytest
from umbel.runner.recorder import Recorder
from umbel.runner.reports import Reports


class Probe(Recorder):
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "metrics.jsonl"
        super().__init__(Reports(folder), self.file)

    def append(self, **line):
        with self.file.open("a") as file:
            print(json.dumps(line), file=file)

    def train(self, *losses):
        with self.training():
            for number, loss in enumerate(losses, 1):
                self.count_messages(2)
                self.record("train", number, {"loss": loss})
                self.record("server", number, {"accuracy": loss / 10})
            self.current.model = {"w": b"trained"}

    def told(self, kind):
        self.finish()
        reports = map(json.loads, (self.folder / "reports").read_text().splitlines())
        return [report for report in reports if report["kind"] == kind]

    def last(self):
        """Of the last training."""
        figures = self.told("figures")
        return {
            (report["round"], key): float(value)
            for report in figures
            for key, value in report["values"].items()
            if report["training"] == self.latest.number
        }


@pytest.fixture
def probe(tmp_path):
    return Probe(tmp_path)


def test_a_phase_by_hand_after_a_strategy_is_a_training_of_its_own(probe):
    probe.train(9, 8)
    probe.count_messages(2)
    probe.note_train_reply()
    probe.append(round=1, accuracy=0.99)
    assert probe.last() == {(1, "accuracy"): 0.99}
    assert [begun["first_message"] for begun in probe.told("training")] == [0, 4]
    assert (probe.latest.model, probe.told("warning")) == ({}, [])


def test_such_a_phase_without_figures_is_warned_of(probe):
    probe.train(9)
    probe.note_train_reply()
    (warning,) = probe.told("warning")
    assert "went on training by hand" in warning["text"]


def test_a_last_line_about_an_earlier_round_costs_nothing(probe):
    probe.train(9, 8)
    probe.append(round=2, other=0.1)
    probe.append(round=1, test=0.7)
    assert probe.last().items() >= {(2, "loss"): 8, (1, "test"): 0.7}.items()
    assert probe.latest.model


def test_a_file_that_is_written_anew_is_read_anew(probe):
    for number, accuracy in [(1, 0.25), (2, 0.75)]:
        probe.file.write_text(json.dumps({"round": number, "accuracy": accuracy}) + "\n")
        probe.read_own_file()
    assert probe.last() == {(1, "accuracy"): 0.25, (2, "accuracy"): 0.75}


def test_trainings_in_two_threads_do_not_mix(probe):
    with probe.training():
        other = threading.Thread(target=probe.train, args=[5])
        other.start()
        other.join()
        probe.record("train", 1, {"loss": 9, "extra": 1})
    assert probe.last() == {(1, "loss"): 5, (1, "accuracy"): 0.5}
    (warning,) = probe.told("warning")
    assert "several trainings at once" in warning["text"]
