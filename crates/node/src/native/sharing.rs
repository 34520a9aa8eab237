//! Sends the server what a run's ClientApps print and write, where the node's owner lets it.
//!
//! All of that goes before the reply that it led to. So whoever sees a run end finds it stored.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, bail};
use chrono::Utc;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use umbel_host::FileVersion;
use umbel_runner::{
    link::{Link, Rpc},
    transfer::blocking,
};
use umbel_wire::umbel::runner::*;
use walkdir::WalkDir;

/// How long output waits to be sent while its ClientApp works.
const LINGER: Duration = Duration::from_secs(1);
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

pub(super) struct ShareCalls {
    pub share: Rpc<ShareRequest, ShareResponse>,
    pub share_file: Rpc<ShareFileRequest, ShareFileResponse>,
}

/// Where a run's output goes.
pub(super) struct Destination {
    pub link: Arc<Link>,
    pub calls: &'static ShareCalls,
    /// Which of a group's workers sends it.
    pub worker: u32,
}

pub(super) struct Sharing {
    to: Destination,
    run_id: u64,
    unsent: Mutex<Unsent>,
    has_news: Notify,
    sending: tokio::sync::Mutex<()>,
    sent_files: Mutex<HashMap<PathBuf, FileVersion>>,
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
    pub fn new(to: Destination, run_id: u64) -> Arc<Self> {
        let (unsent, has_news, sending, sent_files) = Default::default();
        Arc::new(Self { to, run_id, unsent, has_news, sending, sent_files })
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

    /// Never returns.
    pub async fn keep_sending(self: Arc<Self>) {
        loop {
            self.has_news.notified().await;
            sleep(LINGER).await;
            self.send().await;
        }
    }

    /// Sends what there is now. This may be cancelled at any point.
    pub async fn send(&self) {
        let last = self.unsent.lock().last_position;
        let _sending = self.sending.lock().await;
        loop {
            let request = {
                let unsent = &mut *self.unsent.lock();
                let is_done = unsent.pieces.front().is_none_or(|first| first.position > last);
                if is_done && unsent.platform.is_none() && unsent.uses.is_empty() {
                    return;
                }
                let (pieces, platform) = (unsent.seal(), unsent.platform.clone());
                let (uses, worker) = (unsent.first_uses(), self.to.worker);
                ShareRequest { run_id: self.run_id, pieces, platform, worker, uses }
            };
            let (has_platform, use_count) = (request.platform.is_some(), request.uses.len());
            let answer = self.to.link.call(&self.to.calls.share, request).await;
            let unsent = &mut *self.unsent.lock();
            unsent.drop_sealed();
            unsent.uses.drain(..use_count);
            unsent.platform.take_if(|_| has_platform);
            match answer {
                Ok(ShareResponse { is_full: false }) => {}
                Ok(ShareResponse { is_full: true }) => unsent.intake = Intake::Closed,
                Err(refusal) => tracing::debug!("cannot share output: {}", refusal.message()),
            }
        }
    }

    /// Sends the regular files in a ClientApp's folder that have changed since they were last sent.
    pub async fn send_files(&self, partition: Option<u32>, folder: &Path) {
        let entries = WalkDir::new(folder).follow_root_links(false).into_iter().flatten();
        let files = entries.filter(|entry| entry.file_type().is_file());
        for entry in files.collect::<Vec<_>>() {
            let (path, Ok(meta)) = (entry.path(), entry.metadata()) else { continue };
            if self.sent_files.lock().get(path) == Some(&FileVersion::of(&meta)) {
                continue;
            }
            let name = path.strip_prefix(folder).unwrap_or(path);
            match self.send_file(partition, path, name, meta.len()).await {
                Ok(()) => _ = self.sent_files.lock().insert(path.into(), FileVersion::of(&meta)),
                Err(error) => {
                    let name = name.display();
                    let text = format!("umbel: {name} has not reached the server: {error}");
                    tracing::warn!("run {}: {text}", self.run_id);
                    self.add_output(partition, &(text + "\n"));
                }
            }
        }
    }

    async fn send_file(
        &self,
        partition: Option<u32>,
        path: &Path,
        name: &Path,
        size: u64,
    ) -> anyhow::Result<()> {
        let (file, run_id) = (Arc::new(File::open(path)?), self.run_id);
        for offset in (0..size.max(1)).step_by(PIECE_BYTES as usize) {
            let (file, mut content) = (file.clone(), Vec::new());
            let read = move || {
                Ok(file
                    .take(PIECE_BYTES.min(size - offset))
                    .read_to_end(&mut content)
                    .map(|_| content)?)
            };
            let content = blocking(read).await?;
            let (end, name) =
                (size.min(offset + PIECE_BYTES), name.as_os_str().as_bytes().to_vec());
            let piece = ShareFileRequest {
                run_id,
                partition,
                name: name.into(),
                offset,
                content: content.into(),
                size,
            };
            let stored = self.to.link.call(&self.to.calls.share_file, piece).await;
            if stored.map_err(|refusal| anyhow!("{}", refusal.message()))?.size != end {
                bail!("a piece was lost");
            }
        }
        Ok(())
    }
}
