use std::time::Duration;

use super::*;
use crate::workers::worker::{GpuMemory, GpuUse};

/// One GPU on which every further worker helps.
struct Host {
    filling: Filling,
    now: Instant,
}

#[derive(Default)]
struct Outcome {
    error: Option<&'static str>,
    has_run_out: bool,
    lasting_write: Option<String>,
    globals: Globals,
    skips_cache: bool,
}

fn filling(name: &str) -> Outcome {
    let globals = Globals { filled: [(name.to_owned(), 0)].into(), ..Globals::default() };
    Outcome { globals, ..Outcome::default() }
}

impl Host {
    /// Each worker's first message fills the variable `cache`.
    fn with(workers: usize) -> Self {
        let mut host = Self { filling: Filling::new(1, workers, true), now: Instant::now() };
        host.answer(0, filling("cache"));
        for _ in 0..20 {
            let lines = 0..host.filling.workers();
            lines.clone().for_each(|line| host.begin(line));
            host.now += Duration::from_secs(1);
            lines.for_each(|line| assert_eq!(host.end(line, Outcome::default()), Verdict::Keep));
        }
        assert_eq!(host.filling.workers(), workers);
        host
    }

    fn begin(&mut self, line: usize) {
        let message_type = "train".to_owned();
        let start = Start { seq: 7, node: 3, message_type, seat: line, unanswered: 99 };
        self.filling.begin(line, start, self.now);
    }

    fn end(&mut self, line: usize, outcome: Outcome) -> Verdict {
        let Outcome { error, has_run_out, lasting_write, mut globals, skips_cache } = outcome;
        if self.filling.workers[&line].fills.is_empty() && !skips_cache {
            globals.filled.insert("cache".to_owned(), 0);
        }
        let memory = Some(GpuMemory { total: 1000, free: 989, reserved: 10, peak: 10 });
        let gpu =
            GpuUse { memory, allocations: 5, has_run_out, lasting_write, ..GpuUse::default() };
        let error = error.map(str::to_owned);
        let observed = Observed { error, has_died: false, gpu: &gpu, globals: &globals };
        let verdict = self.filling.judge(line, &observed, self.now);
        match verdict {
            Verdict::Keep => self.filling.settle(line, 7, self.now),
            _ => self.filling.forget(line),
        }
        (self.filling.workers()..99).for_each(|line| self.filling.forget(line));
        verdict
    }

    fn answer(&mut self, line: usize, outcome: Outcome) -> Verdict {
        self.begin(line);
        self.end(line, outcome)
    }
}

#[test]
fn running_out_of_memory_counts_only_for_a_worker_that_is_alone() {
    let mut host = Host::with(4);
    let run_out = || Outcome { has_run_out: true, ..Outcome::default() };
    for left in [3, 2, 1] {
        assert_eq!((host.answer(0, run_out()), host.filling.workers()), (Verdict::Discard, left));
    }
    assert_eq!(host.answer(0, run_out()), Verdict::Keep);
    assert!(host.filling.choice().unwrap().ends_with("node 3 has run out of memory with 2"));
}

#[test]
fn an_error_is_the_apps_own_once_it_has_come_with_a_gpu_to_itself() {
    let mut host = Host::with(4);
    let failing = |text| Outcome { error: Some(text), ..Outcome::default() };
    assert_eq!((host.answer(1, failing("drop 1")), host.filling.workers()), (Verdict::Discard, 1));
    assert_eq!((host.answer(0, failing("drop 1")), host.filling.workers()), (Verdict::Keep, 4));
    assert_eq!(host.answer(1, failing("drop 22")), Verdict::Keep);

    (2..4).for_each(|line| _ = host.answer(line, Outcome::default()));
    assert_eq!(host.answer(1, failing("cublasCreate")), Verdict::Discard);
    assert_eq!((host.answer(0, Outcome::default()), host.filling.workers()), (Verdict::Keep, 3));
}

#[test]
fn an_extra_worker_must_fill_what_the_first_has_filled() {
    let mut host = Host::with(2);
    host.filling.forget(1);
    let outcome = Outcome { skips_cache: true, ..Outcome::default() };
    assert_eq!((host.answer(1, outcome), host.filling.workers()), (Verdict::Discard, 1));
}

#[test]
fn an_extra_worker_may_fill_a_known_cache_and_change_nothing_else() {
    let mut host = Host::with(2);
    host.filling.forget(1);
    assert_eq!((host.answer(1, filling("cache")), host.filling.workers()), (Verdict::Keep, 2));
    assert_eq!((host.answer(1, filling("cache")), host.filling.workers()), (Verdict::Discard, 1));
    for _ in 0..MOST_FILLS {
        assert_eq!(host.answer(0, filling("cache")), Verdict::Keep);
    }
    (0..20).for_each(|_| _ = host.answer(0, Outcome::default()));
    assert!(host.filling.choice().unwrap().starts_with("1 worker on each GPU, as messages may"));
}

#[test]
fn a_try_that_cannot_be_taken_back_fails_the_run() {
    let lasting_write = Some("all.csv".to_owned());
    let outcome = Outcome { has_run_out: true, lasting_write, ..Outcome::default() };
    let verdict = Host::with(2).answer(1, outcome);
    assert!(matches!(verdict, Verdict::Fail(cause) if cause.contains("written to all.csv")));
}

#[test]
fn a_cache_must_get_the_same_values_on_every_worker() {
    let making = |entry: &str, checksum| {
        let contents = [(format!("models {entry}"), checksum)].into();
        Outcome { globals: Globals { contents, ..Globals::default() }, ..Outcome::default() }
    };
    let mut host = Host::with(2);
    for (line, entry) in [(0, "a"), (1, "a"), (1, "b")] {
        assert_eq!(host.answer(line, making(entry, 1)), Verdict::Keep);
    }
    // An `lru_cache` would do this with one worker too.
    assert_eq!(host.answer(0, making("a", 2)), Verdict::Keep);
    assert_eq!((host.answer(1, making("a", 2)), host.filling.workers()), (Verdict::Discard, 1));
    let verdict = host.answer(0, making("b", 2));
    assert!(matches!(verdict, Verdict::Fail(cause) if cause.contains("variable models,")));

    let mut host = Host::with(2);
    assert_eq!(host.answer(0, making("a", 1)), Verdict::Keep);
    assert_eq!(host.answer(0, Outcome { has_run_out: true, ..making("a", 1) }), Verdict::Discard);
    assert!(matches!(host.answer(0, making("a", 2)), Verdict::Fail(_)));
}
