//! What a site checks and records of one run: each message that comes in, and all that is to leave.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use umbel_runner::{
    cache::Download,
    pack::Packed,
    payload::Payload,
    transfer::{Announced, blocking},
    workers::{Addressee, Unanswered},
};
use umbel_wire::flower::Run;

use crate::site::{
    Judgement, Site,
    audit::{Event, Exchange},
};

#[derive(Clone)]
pub(super) struct Gate {
    site: Arc<Site>,
    run: Run,
}

/// What the audit says of a message, and again of its reply.
#[derive(Clone, Copy)]
pub(super) struct Heading<'a> {
    pub message: &'a Announced,
    pub to: Addressee,
    /// Known once the message has been downloaded.
    pub round: Option<u32>,
}

impl Heading<'_> {
    fn exchange(self) -> Exchange {
        let metadata = &self.message.metadata;
        Exchange {
            run: metadata.run_id.to_string(),
            message_id: metadata.message_id.clone(),
            kind: metadata.message_type.clone(),
            round: self.round,
            partition: self.to.partition.map(|partition| partition.id),
            records: Vec::new(),
            size: None,
            error: None,
        }
    }

    /// For any reply that is about to be sent. `error` is its reason, if it is an error reply.
    pub fn reply(self, reply: &Packed, error: Option<String>) -> Event {
        let (records, size) = (reply.records.clone(), Some(reply.size()));
        Event::Reply(Exchange { records, size, error, ..self.exchange() })
    }
}

impl Gate {
    pub fn new(site: Arc<Site>, run: Run) -> Self {
        Self { site, run }
    }

    /// Returns the ground on which the run may use the node now.
    pub fn admit(&self) -> Result<String, Unanswered> {
        let hash = &self.run.fab_hash;
        let reason = match self.site.judge(&self.run) {
            Judgement::Accepted(ground) => return Ok(ground),
            Judgement::Refused(reason) => reason,
            Judgement::Undecided => format!("it has not approved the app {hash:.16}"),
        };
        self.site.audit.note(Event::refusal(&self.run, &reason));
        Err(anyhow!("the site refuses the run: {reason}").into())
    }

    pub fn is_open(&self) -> bool {
        matches!(self.site.judge(&self.run), Judgement::Accepted(_))
    }

    /// The app has been stored.
    pub fn record_run(&self, approval: String) -> anyhow::Result<()> {
        let Run { run_id, account_name, fab_hash, .. } = &self.run;
        let manifest = self.site.apps.manifest(fab_hash.parse().ok().context("no hash")?)?;
        let (app, version) = (manifest.app.escape_debug(), manifest.version.escape_debug());
        tracing::info!(
            "run {run_id}: working for {app} {version} ({fab_hash:.16}), which the server says is from \
             {account_name:.80?}"
        );
        self.site.audit.record(Event::run(&self.run, manifest, approval)).map(drop)
    }

    pub fn record_message(&self, heading: Heading, download: &Download) -> anyhow::Result<()> {
        let mut exchange = Exchange { records: download.records.clone(), ..heading.exchange() };
        // The ClientApp sees the type in the message itself, which need not be that of its envelope.
        let metadata = download.batch.messages.first().map(|message| &message.metadata);
        metadata.inspect(|metadata| exchange.kind.clone_from(&metadata.message_type));
        self.site.audit.record(Event::Message(exchange)).map(drop)
    }

    /// Under a policy, a ClientApp cannot change a reply between its audit and its upload.
    pub async fn seal(&self, payload: Payload) -> anyhow::Result<Payload> {
        if self.site.policy.is_none() {
            return Ok(payload);
        }
        blocking(move || Ok(payload.snapshot()?)).await
    }

    /// Lets a ClientApp's reply leave, or says why it may not.
    pub async fn release(
        &self,
        heading: Heading<'_>,
        reply: &Packed,
        error: Option<String>,
    ) -> Result<(), Unanswered> {
        self.admit()?;
        let most = self.site.policy.as_ref().and_then(|policy| policy.max_reply);
        if let Some(most) = most.filter(|most| reply.size() > most.0) {
            let [size, most] = [ByteSize(reply.size()), most].map(|size| size.display().si());
            let cause = anyhow!("it has {size}, and the site's policy has `max-reply` at {most}");
            return Err(Unanswered::unsendable(cause));
        }
        Ok(self.record(heading.reply(reply, error)).await?)
    }

    /// To be called before anything leaves. Under a policy, the entry outlasts a power cut.
    pub async fn record(&self, event: Event) -> anyhow::Result<()> {
        let file = self.site.audit.record(event)?;
        if self.site.policy.is_some() {
            blocking(move || file.sync_data().context("cannot write the audit")).await?;
        }
        Ok(())
    }
}
