//! A server in this process with nodes beside it, for as long as one command takes.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};
use umbel_host::python::runner::Runner;

use umbel_campaign::hosts::{Job, JobNodes, NodeSettings};
use umbel_coordinator::{Coordinator, Token};
use umbel_server::{
    Config, Server,
    state_dir::{secrets::write_private, storage},
};

use crate::{commands::serve::flags::Flags, logging};

const JOIN_TOKEN: &str = "join.token";

pub struct JobServer {
    server: Server,
    pub nodes: JobNodes,
    /// Its state directory, as an absolute path.
    pub dir: PathBuf,
}

impl JobServer {
    /// `words` are the user's `--serve-arg`s, and `adjust` says what the command itself needs.
    pub async fn start(
        dir: &Path,
        words: &[OsString],
        runner: Runner,
        adjust: impl FnOnce(&mut Config),
    ) -> anyhow::Result<Self> {
        let flags = Flags::for_job(words)?;
        storage::create_dir(dir)?;
        logging::start(false, Some(&dir.join("server.log")), flags.log_format)?;
        let mut config = Config::from(flags).for_job(dir.to_owned());
        // `--serve-arg=--runner=stock` gives native nodes a stock ServerApp.
        if config.apps.runner == Runner::default() {
            config.apps.runner = runner;
        }
        adjust(&mut config);
        let (server, dir) = (Server::start(&config).await?, std::path::absolute(dir)?);

        let token = umbel_auth::new_token();
        write_private(&dir.join(JOIN_TOKEN), &token.0)?;
        server.coordinator.admit_job_nodes(Token::hash(token.0.as_bytes())).await?;
        let nodes = JobNodes::new(server.coordinator.clone(), dir.clone(), server.withheld.clone());
        Ok(Self { server, nodes, dir })
    }

    pub fn coordinator(&self) -> Coordinator {
        self.server.coordinator.clone()
    }

    /// Returns once every node is ready.
    pub async fn start_nodes(
        &mut self,
        job: &Job,
        mut settings: NodeSettings,
    ) -> anyhow::Result<()> {
        settings.flags.extend(["--join-token-file".into(), self.dir.join(JOIN_TOKEN).into()]);
        self.nodes.start(job, &settings).await
    }

    /// Ends everything. Runs and logs stay in the state directory.
    pub async fn shut_down(self, cause: &str) {
        self.nodes.shut_down(cause).await;
        self.server.shut_down(cause).await;
    }
}
