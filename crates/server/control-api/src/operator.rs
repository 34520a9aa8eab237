//! The Operator service, which the `umbel` command calls: who may make each call, and its handler.

use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use tonic::{Request, Response, Status, codegen::BoxStream};
use umbel_net::{Router, Rpc, admitted};
use umbel_run_state::AccountRole;
use umbel_wire::{
    Fault, FaultKind,
    umbel::{
        operator_server::{Operator, OperatorServer, SERVICE_NAME},
        *,
    },
};

use crate::{
    Control,
    access::{Caller, ControlApi, routes},
    campaigns, dashboard, evidence, figures, nodes, runs, sign_in, storage, why,
};

pub fn router(control: &Arc<Control>) -> Router {
    let service = Service(Arc::new(ControlApi::new(control, None)));
    let server = OperatorServer::new(service).max_decoding_message_size(campaigns::SUBMIT_BYTES);
    let needing = |role| routes(control, SERVICE_NAME, role);
    let viewers = [
        "GetRun",
        "ListRuns",
        "FindRuns",
        "GetEvidence",
        "ListCurves",
        "WaitForRun",
        "ReadLog",
        "ListNodes",
        "ListEvents",
        "ListMetrics",
        "GetCampaign",
        "ListCampaigns",
        "ReportCampaign",
        "Explain",
        "ApproveLogin",
    ];
    let submitters = [
        Rpc::limited("SubmitRun", runs::SUBMIT_BYTES),
        Rpc::limited("SubmitCampaign", campaigns::SUBMIT_BYTES),
        "StopRun".into(),
        "ResumeRun".into(),
        "GetStoredApp".into(),
        "SteerCampaign".into(),
        "PullOutputs".into(),
        "GetCode".into(),
    ];
    let admins = [
        "AddNode",
        "DrainNode",
        "ResumeNode",
        "LabelNode",
        "RemoveNode",
        "CreateToken",
        "ListTokens",
        "RevokeToken",
        "Backup",
        "Prune",
    ];
    Router::default()
        .with(needing(None).generated(server.clone(), ["GetServer"]))
        .with(needing(Some(AccountRole::Viewer)).generated(server.clone(), viewers))
        .with(needing(Some(AccountRole::Submitter)).generated(server.clone(), submitters))
        .with(needing(Some(AccountRole::Admin)).generated(server, admins))
}

/// Tells the command which server process it has reached, if the two can understand each other.
pub fn identify(instance: &str, request: GetServerRequest) -> Result<Server, Fault> {
    let version = env!("CARGO_PKG_VERSION");
    if request.revision != REVISION {
        let text = format!(
            "it is another release of Umbel ({version}); use the umbel command that came with it"
        );
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    Ok(Server { instance: instance.to_owned(), version: version.to_owned(), revision: REVISION })
}

struct Service(Arc<ControlApi>);

type RpcResult<M> = Result<Response<M>, Status>;

impl Service {
    async fn handle<M, T, F>(
        &self,
        request: Request<M>,
        handler: fn(Arc<ControlApi>, Caller, M) -> F,
    ) -> RpcResult<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let (caller, message) = admitted(request);
        Ok(Response::new(handler(self.0.clone(), caller, message).await?))
    }
}

fn streamed<M>(
    response: Response<impl Stream<Item = Result<M, Fault>> + Send + 'static>,
) -> Response<BoxStream<M>> {
    response.map(|messages| Box::pin(messages.err_into()) as BoxStream<M>)
}

#[tonic::async_trait]
impl Operator for Service {
    async fn get_server(&self, request: Request<GetServerRequest>) -> RpcResult<Server> {
        Ok(Response::new(identify(&self.0.instance, request.into_inner())?))
    }

    async fn submit_run(&self, request: Request<SubmitRunRequest>) -> RpcResult<Run> {
        self.handle(request, runs::submit).await
    }

    async fn resume_run(&self, request: Request<ResumeRunRequest>) -> RpcResult<Run> {
        self.handle(request, runs::resume).await
    }

    async fn get_run(&self, request: Request<RunRequest>) -> RpcResult<Run> {
        self.handle(request, runs::get).await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> RpcResult<RunList> {
        self.handle(request, runs::list).await
    }

    async fn find_runs(&self, request: Request<FindRunsRequest>) -> RpcResult<RunIds> {
        self.handle(request, runs::find).await
    }

    async fn get_evidence(&self, request: Request<RunRequest>) -> RpcResult<Evidence> {
        self.handle(request, evidence::get).await
    }

    async fn get_code(&self, request: Request<RunRequest>) -> RpcResult<Code> {
        self.handle(request, evidence::code).await
    }

    async fn stop_run(&self, request: Request<RunRequest>) -> RpcResult<Run> {
        self.handle(request, runs::stop).await
    }

    async fn wait_for_run(&self, request: Request<RunRequest>) -> RpcResult<Run> {
        self.handle(request, runs::wait).await
    }

    type ReadLogStream = BoxStream<LogChunk>;

    async fn read_log(&self, request: Request<ReadLogRequest>) -> RpcResult<Self::ReadLogStream> {
        self.handle(request, runs::read_log).await.map(streamed)
    }

    async fn list_metrics(&self, request: Request<RunRequest>) -> RpcResult<MetricList> {
        self.handle(request, figures::listing::list).await
    }

    async fn list_curves(&self, request: Request<RunRequest>) -> RpcResult<CurveList> {
        self.handle(request, figures::listing::curves).await
    }

    async fn submit_campaign(
        &self,
        request: Request<SubmitCampaignRequest>,
    ) -> RpcResult<Campaign> {
        self.handle(request, campaigns::submit).await
    }

    async fn get_stored_app(&self, request: Request<StoredAppRequest>) -> RpcResult<StoredApp> {
        self.handle(request, campaigns::stored_app).await
    }

    async fn get_campaign(&self, request: Request<CampaignRequest>) -> RpcResult<Campaign> {
        self.handle(request, campaigns::get).await
    }

    async fn list_campaigns(
        &self,
        request: Request<ListCampaignsRequest>,
    ) -> RpcResult<CampaignList> {
        self.handle(request, campaigns::list).await
    }

    async fn report_campaign(
        &self,
        request: Request<CampaignRequest>,
    ) -> RpcResult<CampaignReport> {
        self.handle(request, dashboard::report).await
    }

    async fn steer_campaign(&self, request: Request<SteerCampaignRequest>) -> RpcResult<Campaign> {
        self.handle(request, campaigns::steer).await
    }

    type PullOutputsStream = BoxStream<ArchivePiece>;

    async fn pull_outputs(
        &self,
        request: Request<PullRequest>,
    ) -> RpcResult<Self::PullOutputsStream> {
        self.handle(request, storage::pull).await.map(streamed)
    }

    type BackupStream = BoxStream<ArchivePiece>;

    async fn backup(&self, request: Request<BackupRequest>) -> RpcResult<Self::BackupStream> {
        self.handle(request, storage::back_up).await.map(streamed)
    }

    async fn prune(&self, request: Request<PruneRequest>) -> RpcResult<PruneReport> {
        self.handle(request, storage::prune).await
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> RpcResult<NodeList> {
        self.handle(request, nodes::list).await
    }

    async fn drain_node(&self, request: Request<NodeRequest>) -> RpcResult<Node> {
        self.handle(request, nodes::drain).await
    }

    async fn resume_node(&self, request: Request<NodeRequest>) -> RpcResult<Node> {
        self.handle(request, nodes::resume).await
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> RpcResult<EventList> {
        self.handle(request, why::list_events).await
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> RpcResult<Explanation> {
        self.handle(request, why::explain).await
    }

    async fn add_node(&self, request: Request<AddNodeRequest>) -> RpcResult<Node> {
        self.handle(request, nodes::add).await
    }

    async fn label_node(&self, request: Request<LabelNodeRequest>) -> RpcResult<Node> {
        self.handle(request, nodes::label).await
    }

    async fn remove_node(&self, request: Request<NodeRequest>) -> RpcResult<Node> {
        self.handle(request, nodes::remove).await
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> RpcResult<NewToken> {
        self.handle(request, sign_in::create_token).await
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> RpcResult<TokenList> {
        self.handle(request, sign_in::list_tokens).await
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> RpcResult<TokenInfo> {
        self.handle(request, sign_in::revoke_token).await
    }

    async fn approve_login(&self, request: Request<ApproveLoginRequest>) -> RpcResult<Account> {
        self.handle(request, sign_in::approve_login).await
    }
}
