"""Which figures the runner keeps, and how it tells trainings apart. This needs no flwr."""

import json
import pickle
import threading

import numpy as np
import pytest
from umbel.runner.channel.reports import Reports
from umbel.runner.record.clocks import Numbering
from umbel.runner.record.recorder import Recorder


class Probe(Recorder):
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "metrics.jsonl"
        super().__init__(Reports(folder), self.file)

    def append(self, **line):
        with self.file.open("a") as file:
            print(json.dumps(line, default=str), file=file)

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

    def warnings(self):
        return "; ".join(report["text"] for report in self.told("warning"))

    def last(self):
        """Of the last training."""
        figures = self.told("figures")
        return {
            (report["round"], key): float(value) if isinstance(value, str) else [*map(float, value)]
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


def test_a_key_of_the_strategy_that_is_written_again_begins_no_training(probe):
    probe.train(9, 8)
    probe.append(round=1, accuracy=90)
    probe.append(round=2, accuracy=80)
    kept = {(2, "loss"): 8, (2, "accuracy"): 80, (2, "accuracy#1"): 0.8}
    assert probe.last().items() >= kept.items()
    assert "several values of server.accuracy" in probe.warnings()


def test_a_phase_by_hand_may_begin_with_an_evaluation(probe):
    probe.train(9, 8)
    probe.append(round=0, accuracy=0.8)
    probe.read_own_file()
    probe.count_messages(2)
    probe.note_train_reply()
    probe.append(round=1, accuracy=0.99)
    assert probe.last() == {(1, "accuracy"): 0.99}


def test_a_loop_whose_rounds_fall_after_its_last_message_is_warned_of(probe):
    probe.count_messages(2)
    for number in (1, 2, 1):
        probe.append(round=number, accuracy=number)
    assert "went back to an earlier round" in probe.warnings()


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


def test_matrices_nested_dicts_and_numbers_as_text_are_kept(probe):
    probe.record("server", 1, {"confusion": np.eye(2), "by": "resnet18", "none": None})
    probe.append(round=np.int64(1), f1=np.float32(0.5), test={"loss": 0.3, "top": [1, 5]})
    assert probe.last() == {
        (1, "confusion.0"): [1, 0],
        (1, "confusion.1"): [0, 1],
        (1, "f1"): 0.5,
        (1, "test.loss"): 0.3,
        (1, "test.top"): [1, 5],
    }
    assert probe.warnings() == ""


@pytest.mark.parametrize("value", [object(), str(np.ones(2)), "tensor(0.1235)"])
def test_a_value_that_cannot_be_read_is_named(probe, value):
    probe.record("server", 2, {"odd": value, "loss": 1})
    assert probe.last() == {(2, "loss"): 1}
    assert "server.odd of round 2 was left out" in probe.warnings()


def test_each_line_of_a_round_is_kept(probe):
    for client, accuracy in enumerate([0.9, 0.9, 0.1]):
        probe.append(round=1, client=client, accuracy=accuracy)
    last = probe.last()
    assert [last[1, f"accuracy{end}"] for end in ("#1", "#2", "#3", "")] == [0.9, 0.9, 0.1, 0.1]
    assert last[1, "client#2"] == 1
    assert "several values of server.client, server.accuracy" in probe.warnings()


def test_too_many_lines_of_a_round_are_warned_of(probe):
    for step in range(150):
        probe.append(round=1, step=step)
    last = probe.last()
    assert (len(last), last[1, "step#100"], last[1, "step"]) == (101, 99, 149)
    assert "only the first 100 and the last" in probe.warnings()


@pytest.mark.parametrize("classes", [1000, 6000])
def test_a_key_for_each_class_does_not_push_accuracy_out(probe, classes):
    probe.record("server", 1, {**{f"c{n}": n for n in range(classes)}, "accuracy": 0.9})
    assert (probe.last()[1, "accuracy"], len(probe.last())) == (0.9, min(classes + 1, 5000))
    assert max(len(report["values"]) for report in probe.told("figures")) == 1000
    assert ("1001 were left out" in probe.warnings()) == (classes == 6000)


def test_a_resumed_attempt_has_the_same_figures_and_warnings(probe, tmp_path_factory):
    def evaluate_twice(recorder):
        recorder.record("server", 1, {"accuracy": 0.5})
        recorder.record("server", 1, {"accuracy": 0.7})

    with probe.training():
        probe.record("server", 0, {"odd": object()})
        evaluate_twice(probe)
    resumed = Probe(tmp_path_factory.mktemp("resumed"))
    with resumed.training():
        resumed.restore(pickle.loads(pickle.dumps(probe.current.told)))
        evaluate_twice(resumed)
    assert (resumed.last(), resumed.warnings()) == (probe.last(), probe.warnings())
    assert len(resumed.told("warning")) == 2


def test_a_training_continues_another_only_with_its_model(probe):
    probe.train(9)
    for _ in range(2):
        with probe.training({"w": b"trained"}):
            probe.current.model = {"w": b"other"}
    assert [begun["continues"] for begun in probe.told("training")] == [False, True, False]


def test_points_that_are_keyed_by_the_clock_are_numbered_in_their_order():
    series = {"loss": [(0.0, 9), (0.5, 8), (2.0, 7)], "accuracy": [(0.0, 0.1), (2.01, 0.3)]}
    numbering = Numbering()
    assert list(numbering.news(series)) == [
        (0, {"loss": 9}),
        (0, {"accuracy": 0.1}),
        (1, {"loss": 8, "clock": 0.5}),
        (2, {"loss": 7, "clock": 2.0}),
        (2, {"accuracy": 0.3}),
    ]
    series["loss"].append((2.5, 6))
    assert list(numbering.news(series)) == [(3, {"loss": 6, "clock": 2.5})]


def test_text_under_a_key_that_was_a_number_is_warned_of_and_a_label_is_not(probe):
    probe.append(round=1, split="test", accuracy=0.1)
    probe.append(round=2, split="test", accuracy="91.5%")
    assert probe.warnings().startswith("server.accuracy of round 2 was left out")


def test_what_an_app_reuses_for_several_rounds_does_not_replace_their_figures(probe):
    record, values = {}, [0]
    with probe.training():
        for number in (1, 2):
            record["a"] = values[0] = number
            probe.record("server", number, record)
            probe.record("train", number, {"b": values, "c": 0})
        probe.correct_all("server", {1: [record], 2: [record]})
        probe.correct_all("train", {it: [{"b": values, "c": 5}] for it in (1, 2)})
    assert [probe.last()[1, key] for key in "abc"] == [1, [1], 5]
