//! Starts a ServerApp under a shim, or finds one that an earlier server started.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, Error};
use backon::Retryable;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Claimed;
use umbel_run_state::{Environment, RunId, RunRecord};
use umbel_runner::attend::{
    files::{AppFiles, Contact, Launch, Trust},
    mirror::Mirror,
    program::Program,
    shim_handle::Shim,
    start::{Start, StartOptions},
};
use umbel_runtime_api::{Runtime, Scope, describe_workplace};
use umbel_wire::flower::fab::Manifest;
use umbel_wire::retry::pauses;
use umbel_wire::umbel::runner::workplace::Folder;

use crate::launcher::{Launcher, used_files::edited_names};

const BIND_PAUSE: Duration = Duration::from_millis(200);

impl Launcher {
    async fn choose_program(&self, run: &RunRecord, fab: &[u8]) -> anyhow::Result<Program> {
        let asked = run.options.execution.app_env.as_deref();
        let (env, reason) =
            self.options.app_envs.choose(asked, &Manifest::read(fab)?).map_err(Error::msg)?;
        let used = Environment { name: env.name.clone(), release: env.version() };
        self.insist(|| self.coordinator.note_environment(run.id, &used, reason.as_deref())).await;
        let plan = run.options.execution.simulation.as_ref().map(umbel_messages::simulation_plan);
        let program = Program::choose(env, self.options.start.runner, plan).await;
        let program = program.and_then(|program| program.fit_for(run.options.execution.seed));
        let mut program = program.map_err(Error::msg)?;
        program.python_arguments.clone_from(&run.options.execution.debug);
        let remark = [program.remark.clone()];
        self.insist(|| self.coordinator.annotate(run.id, &remark, None)).await;
        if program.has_reports() {
            self.insist(|| self.coordinator.expect_reports(run.id)).await;
        }
        Ok(program)
    }

    /// The ServerApp's listener serves until `stop` is cancelled.
    pub(crate) async fn start(
        &self,
        Claimed { run, token }: &Claimed,
        files: &AppFiles,
        stop: CancellationToken,
    ) -> anyhow::Result<Shim> {
        let attempt = self.fetch_checkpoints(run, files).await?;
        let fab = self.coordinator.fab(run.app.fab).await?;
        let program = self.choose_program(run, &fab).await?;
        let stored = self.stored_files(run).await?;
        let remark = edited_names(&stored).map(|names| {
            format!("{names} changed after its first use; the run gets the stored copy")
        });
        self.insist(|| self.coordinator.annotate(run.id, remark.as_slice(), None)).await;
        self.check_inputs(run).await?;

        let listener = umbel_net::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = listener.local_addr()?;
        let edited = stored.iter().filter(|file| file.is_edited);
        let start = Start {
            state_dir: &self.options.dir,
            run: umbel_messages::run(run, String::new()),
            fab,
            program: &program,
            server: Contact { address: address.to_string(), trust: Trust::Plaintext },
            token: &token.0,
            workplace: describe_workplace(&self.coordinator, run).await?,
            attempt,
            outputs: &self.coordinator.outputs()?.create(run.id)?,
            log_limit: self.coordinator.read(|state, _| state.settings().limits.log_bytes).await?,
            restored: edited.map(|file| (file.path.clone(), file.stored.clone())).collect(),
        };
        // A process is confined when it starts, so such a ServerApp cannot be forked.
        let is_one_of_many =
            start.workplace.campaign.is_some() && start.workplace.folder() != Folder::Confined;
        let StartOptions { installation, withheld, .. } = &self.options.start;
        let app =
            program.forkable(&start.run, &start.fab, *installation).filter(|_| is_one_of_many);
        let command = start.prepare(&self.options.start).await?;
        let mirror = files.read::<Mirror>();
        self.write_scope(run, files, &stored, program.env(), mirror.as_ref()).await?;
        let fork = async |shim: &_| self.forks.start(app?, shim, files, withheld).await;
        let shim = Shim::start(command, files, Some(address), fork).await?;
        self.serve(run.id, &shim, listener, stop);
        Ok(shim)
    }

    pub(crate) async fn adopt(
        &self,
        run: RunId,
        files: &AppFiles,
        stop: CancellationToken,
    ) -> anyhow::Result<Shim> {
        let shim = Shim::adopt(files)?;
        if let (Some(_), Some(Launch { address: Some(address), .. })) = (shim.process, files.read())
        {
            // An outgoing connection of some other program may have the port for a moment.
            let bind = || async { umbel_net::bind(address) };
            let listener = bind.retry(pauses(BIND_PAUSE, BIND_PAUSE).with_max_times(50)).await;
            let listener = listener.with_context(|| format!("cannot listen on {address} again"))?;
            self.serve(run, &shim, listener, stop);
        }
        Ok(shim)
    }

    fn serve(&self, run: RunId, shim: &Shim, listener: TcpListener, stop: CancellationToken) {
        let scope = Scope::Private {
            run,
            port: listener.local_addr().map_or(0, |address| address.port()),
            shim: shim.process.filter(|_| self.options.has_accounts),
        };
        let runtime = Runtime { coordinator: self.coordinator.clone(), scope };
        tokio::spawn(umbel_net::serve(listener, runtime.router(), stop));
    }
}
