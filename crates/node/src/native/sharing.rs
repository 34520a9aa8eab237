//! Sends the server what a run's ClientApps print and write, where the node's owner lets it.
//!
//! All of that goes before the reply that it led to. So whoever sees a run end finds it stored.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::sleep;
use umbel_host::FileVersion;
use umbel_runner::{
    link::{Link, Rpc},
    pieces,
    workers::Sharing,
};
use umbel_wire::{flower::object::digest, umbel::runner::*};

use super::gate::Gate;
use crate::site::audit::Event;

const SHARE: Rpc<ShareRequest, ShareResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Share");
const SHARE_FILE: Rpc<ShareFileRequest, ShareFileResponse> =
    Rpc::large("/umbel.v1.runner.NodeRunner/ShareFile");
/// How long output waits to be sent while its ClientApp works.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Sender {
    link: Arc<Link>,
    run_id: u64,
    sharing: Arc<Sharing>,
    gate: Option<Gate>,
    sending: tokio::sync::Mutex<()>,
    sent_files: Mutex<HashMap<PathBuf, FileVersion>>,
}

impl Sender {
    pub fn new(
        link: Arc<Link>,
        run_id: u64,
        sharing: Arc<Sharing>,
        gate: Option<Gate>,
    ) -> Arc<Self> {
        let (sending, sent_files) = Default::default();
        Arc::new(Self { link, run_id, sharing, gate, sending, sent_files })
    }

    /// Says whether that may leave.
    async fn record(&self, event: impl FnOnce() -> Event) -> anyhow::Result<()> {
        let Some(gate) = &self.gate else { return Ok(()) };
        ensure!(gate.is_open(), "the site refuses the run");
        gate.record(event()).await
    }

    /// Never returns.
    pub async fn keep_sending(self: Arc<Self>) {
        loop {
            self.sharing.has_news.notified().await;
            sleep(LINGER).await;
            self.send().await;
        }
    }

    /// Sends what there is now. This may be cancelled at any point.
    pub async fn send(&self) {
        let last = self.sharing.position();
        let _sending = self.sending.lock().await;
        while let Some(request) = self.sharing.unsent(self.run_id, last) {
            let ShareRequest { pieces, platform, uses, .. } = &request;
            let texts = pieces.iter().map(|piece| &piece.text).chain(platform).chain(uses);
            let event = || Event::text(self.run_id, &String::from_iter(texts.map(String::as_str)));
            if let Err(error) = self.record(event).await {
                tracing::warn!("run {}: its output stays here: {error:#}", self.run_id);
                self.sharing.delivered(&request, ShareResponse::default());
                continue;
            }
            let answer = self.link.call(&SHARE, request.clone()).await;
            let answer = answer.inspect_err(|why| tracing::debug!("cannot share output: {why}"));
            self.sharing.delivered(&request, answer.unwrap_or_default());
        }
    }

    /// Sends the regular files in a ClientApp's folder that have changed since they were last sent.
    pub async fn send_files(&self, partition: Option<u32>, folder: &Path) {
        for (name, meta) in pieces::list(folder).collect::<Vec<_>>() {
            let (file, version) = (folder.join(path(&name)), FileVersion::of(&meta));
            if self.sent_files.lock().get(&file) == Some(&version) {
                continue;
            }
            match self.send_file(partition, folder, name.clone()).await {
                Ok(()) => _ = self.sent_files.lock().insert(file, version),
                Err(error) => {
                    let name = path(&name).display();
                    let text = format!("umbel: {name} has not reached the server: {error}");
                    tracing::warn!("run {}: {text}", self.run_id);
                    self.sharing.add_output(partition, &(text + "\n"));
                }
            }
        }
    }

    async fn send_file(
        &self,
        partition: Option<u32>,
        folder: &Path,
        name: Bytes,
    ) -> anyhow::Result<()> {
        for piece in pieces::read(folder, name)? {
            let Piece { name, size, offset, content } = piece?;
            let (run_id, end) = (self.run_id, size.min(offset + PIECE_BYTES));
            self.record(|| Event::File {
                run: run_id.to_string(),
                name: String::from_utf8_lossy(&name).into_owned(),
                offset,
                size: content.len() as u64,
                hash: hex::encode(digest(&content)),
            })
            .await?;
            let piece = ShareFileRequest { run_id, partition, name, offset, content, size };
            let stored = self.link.call(&SHARE_FILE, piece).await;
            if stored.map_err(|refusal| anyhow!("{}", refusal.message()))?.size != end {
                bail!("a piece was lost");
            }
        }
        Ok(())
    }
}
