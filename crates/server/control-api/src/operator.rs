//! The Operator service, which the `umbel` command calls: who may make each call, and its handler.

use std::sync::Arc;

use futures_util::TryStreamExt;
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
    access::{Caller, routes},
    campaigns, dashboard, evidence, figures, nodes, runs, sign_in, storage, why,
};

pub fn router(control: &Arc<Control>) -> Router {
    let server = OperatorServer::new(Service).max_decoding_message_size(campaigns::SUBMIT_BYTES);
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

struct Service;

type RpcResult<M> = Result<Response<M>, Status>;

/// Implements each call by passing it to its handler, with the caller that its route has admitted.
macro_rules! handlers {
    (
        $($call:ident($request:ty) -> $answer:ty = $handler:path;)+
        @streams
        $($opener:ident($opening:ty) -> $stream:ident<$item:ty> = $source:path;)+
    ) => {
        #[tonic::async_trait]
        impl Operator for Service {
            async fn get_server(&self, request: Request<GetServerRequest>) -> RpcResult<Server> {
                let (caller, message) = admitted::<Caller, _>(request);
                Ok(Response::new(identify(&caller.instance, message)?))
            }

            $(async fn $call(&self, request: Request<$request>) -> RpcResult<$answer> {
                let (caller, message) = admitted::<Caller, _>(request);
                Ok(Response::new($handler(caller, message).await?))
            })+

            $(type $stream = BoxStream<$item>;

            async fn $opener(&self, request: Request<$opening>) -> RpcResult<BoxStream<$item>> {
                let (caller, message) = admitted::<Caller, _>(request);
                let items = $source(caller, message).await?;
                Ok(Response::new(Box::pin(items.err_into::<Status>()) as BoxStream<$item>))
            })+
        }
    };
}

handlers! {
    submit_run(SubmitRunRequest) -> Run = runs::submit;
    resume_run(ResumeRunRequest) -> Run = runs::resume;
    get_run(RunRequest) -> Run = runs::get;
    list_runs(ListRunsRequest) -> RunList = runs::list;
    find_runs(FindRunsRequest) -> RunIds = runs::find;
    get_evidence(RunRequest) -> Evidence = evidence::get;
    get_code(RunRequest) -> Code = evidence::code;
    stop_run(RunRequest) -> Run = runs::stop;
    wait_for_run(RunRequest) -> Run = runs::wait;
    list_metrics(RunRequest) -> MetricList = figures::listing::list;
    list_curves(RunRequest) -> CurveList = figures::listing::curves;
    submit_campaign(SubmitCampaignRequest) -> Campaign = campaigns::submit;
    get_stored_app(StoredAppRequest) -> StoredApp = campaigns::stored_app;
    get_campaign(CampaignRequest) -> Campaign = campaigns::get;
    list_campaigns(ListCampaignsRequest) -> CampaignList = campaigns::list;
    report_campaign(CampaignRequest) -> CampaignReport = dashboard::report;
    steer_campaign(SteerCampaignRequest) -> Campaign = campaigns::steer;
    prune(PruneRequest) -> PruneReport = storage::prune;
    list_nodes(ListNodesRequest) -> NodeList = nodes::list;
    drain_node(NodeRequest) -> Node = nodes::drain;
    resume_node(NodeRequest) -> Node = nodes::resume;
    list_events(ListEventsRequest) -> EventList = why::list_events;
    explain(ExplainRequest) -> Explanation = why::explain;
    add_node(AddNodeRequest) -> Node = nodes::add;
    label_node(LabelNodeRequest) -> Node = nodes::label;
    remove_node(NodeRequest) -> Node = nodes::remove;
    create_token(CreateTokenRequest) -> NewToken = sign_in::create_token;
    list_tokens(ListTokensRequest) -> TokenList = sign_in::list_tokens;
    revoke_token(RevokeTokenRequest) -> TokenInfo = sign_in::revoke_token;
    approve_login(ApproveLoginRequest) -> Account = sign_in::approve_login;
    @streams
    read_log(ReadLogRequest) -> ReadLogStream<LogChunk> = runs::read_log;
    pull_outputs(PullRequest) -> PullOutputsStream<ArchivePiece> = storage::pull;
    backup(BackupRequest) -> BackupStream<ArchivePiece> = storage::back_up;
}
