//! Gathers what a run's ClientApps print and use, until it is sent.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::Notify;
use umbel_wire::umbel::runner::*;

/// While the server is away or the line is slow, output past this is dropped.
const MOST_UNSENT_BYTES: usize = 16 << 20;
/// With pieces of the largest size, a call stays below the server's limit.
const CALL_BYTES: usize = INLINE_BYTES as usize;
/// What a piece takes beside its text.
const PIECE_OVERHEAD: usize = 32;
/// A run that reads ever new files makes the node forget which uses it has sent.
const MOST_KNOWN_USES: usize = 20_000;
const GAP: &str =
    "\numbel: some output is left out here, since it came faster than it could be sent\n";

pub struct Sharing {
    /// Which of a group's or a host's seats it is for.
    worker: u32,
    unsent: Mutex<Unsent>,
    pub has_news: Notify,
}

#[derive(Default)]
struct Unsent {
    pieces: VecDeque<Printed>,
    bytes: usize,
    /// So many of the first pieces may have reached the server, and so must not grow.
    sealed: usize,
    last_position: i64,
    platform: Option<String>,
    uses: VecDeque<String>,
    /// Each fresh worker reports the same modules again.
    known_uses: HashSet<String>,
    has_traceback: bool,
    intake: Intake,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Intake {
    #[default]
    Open,
    /// Until some of what is unsent has gone.
    Congested,
    /// The server keeps no more.
    Closed,
}

impl Unsent {
    fn push(&mut self, partition: Option<u32>, text: &str, is_traceback: bool) {
        self.bytes += text.len();
        let is_sealed = self.pieces.len() == self.sealed;
        if let Some(last) = self.pieces.back_mut().filter(|_| !is_sealed && !is_traceback)
            && (last.partition, last.is_traceback) == (partition, false)
            && last.text.len() + text.len() <= PRINTED_BYTES
        {
            return last.text.push_str(text);
        }
        self.last_position = Utc::now().timestamp_micros().max(self.last_position + 1);
        let (position, text) = (self.last_position, text.to_owned());
        self.pieces.push_back(Printed { partition, position, text, is_traceback });
    }

    /// The first pieces, as many as one call takes.
    fn seal(&mut self) -> Vec<Printed> {
        let mut bytes = 0;
        let fitting = self.pieces.iter().take_while(|piece| {
            bytes += piece.text.len() + PIECE_OVERHEAD;
            bytes <= CALL_BYTES
        });
        let pieces: Vec<_> = fitting.cloned().collect();
        self.sealed = pieces.len();
        pieces
    }

    /// The first uses, as many as fit into one call beside its pieces.
    fn first_uses(&self) -> Vec<String> {
        let mut bytes = 0;
        let fitting = self.uses.iter().take_while(|line| {
            bytes += line.len() + PIECE_OVERHEAD;
            bytes <= CALL_BYTES / 4
        });
        fitting.cloned().collect()
    }

    fn drop_sealed(&mut self) {
        let sent = self.pieces.drain(..std::mem::take(&mut self.sealed));
        self.bytes -= sent.map(|piece| piece.text.len()).sum::<usize>();
        if self.intake == Intake::Congested {
            self.intake = Intake::Open;
        }
    }
}

impl Sharing {
    pub(super) fn new(worker: u32) -> Arc<Self> {
        Arc::new(Self { worker, unsent: Mutex::default(), has_news: Notify::new() })
    }

    /// `text` is shorter than a piece can be.
    pub fn add_output(&self, partition: Option<u32>, text: &str) {
        let unsent = &mut *self.unsent.lock();
        match unsent.intake {
            Intake::Open if text.is_empty() => return,
            Intake::Open if unsent.bytes < MOST_UNSENT_BYTES => unsent.push(partition, text, false),
            Intake::Open => {
                unsent.push(partition, GAP, false);
                unsent.intake = Intake::Congested;
            }
            Intake::Congested | Intake::Closed => return,
        }
        self.has_news.notify_one();
    }

    /// Only the run's first is kept. The output has them all.
    pub fn add_traceback(&self, partition: Option<u32>, text: &str) {
        let unsent = &mut *self.unsent.lock();
        if !text.is_empty() && !std::mem::replace(&mut unsent.has_traceback, true) {
            let end = &text[text.ceil_char_boundary(text.len().saturating_sub(PRINTED_BYTES))..];
            unsent.push(partition, end, true);
        }
    }

    pub fn add_uses(&self, mut uses: Vec<String>) {
        let unsent = &mut *self.unsent.lock();
        if unsent.known_uses.len() > MOST_KNOWN_USES {
            unsent.known_uses.clear();
        }
        uses.retain(|line| line.len() < CALL_BYTES / 8 && unsent.known_uses.insert(line.clone()));
        unsent.uses.extend(uses);
    }

    pub fn set_platform(&self, description: String) {
        self.unsent.lock().platform = Some(description);
        self.has_news.notify_one();
    }

    /// What to send next, unless there is nothing from before `until`. It stays until it is
    /// [`Self::delivered`].
    pub fn unsent(&self, run_id: u64, until: i64) -> Option<ShareRequest> {
        let unsent = &mut *self.unsent.lock();
        let has_output = unsent.pieces.front().is_some_and(|first| first.position <= until);
        (has_output || unsent.platform.is_some() || !unsent.uses.is_empty()).then(|| ShareRequest {
            run_id,
            pieces: unsent.seal(),
            platform: unsent.platform.clone(),
            worker: self.worker,
            uses: unsent.first_uses(),
        })
    }

    /// The position of the last piece of output so far.
    pub fn position(&self) -> i64 {
        self.unsent.lock().last_position
    }

    pub fn delivered(&self, request: &ShareRequest, ShareResponse { is_full }: ShareResponse) {
        let unsent = &mut *self.unsent.lock();
        unsent.drop_sealed();
        unsent.uses.drain(..request.uses.len());
        unsent.platform.take_if(|_| request.platform.is_some());
        if is_full {
            unsent.intake = Intake::Closed;
        }
    }
}
