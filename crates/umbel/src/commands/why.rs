//! `umbel why` and `umbel events`.

use umbel_client::{Status, Target};
use umbel_host::stacks::{self, Stacks};
use umbel_run_state::abridge_to;
use umbel_wire::umbel::{
    Event, ExplainRequest, Explanation, ListEventsRequest, MessageOutcome, Round, Subject,
};

use crate::output::{Output, inert, local_time, table};

/// The table shows the latest rounds, and earlier ones that lost a reply. JSON has all.
const LATEST_ROUNDS: usize = 10;
const MOST_NAMED: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// A run's id, or a node's id or name
    #[arg(value_name = "RUN|NODE")]
    subject: String,
    /// Print where each of the run's Python processes on this host is
    #[arg(long)]
    stacks: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { subject, stacks, output, target }: Args) -> anyhow::Result<Status> {
    let (target, subject) = target.find_run(&subject).await?;
    if stacks {
        return print_stacks(&subject, output).map(|()| Status::Completed);
    }
    let explanation =
        target.read(async |api| api.explain(ExplainRequest { subject }).await).await?;
    output.print(&explanation, render).map(|()| Status::Completed)
}

fn print_stacks(run: &str, output: Output) -> anyhow::Result<()> {
    let all = stacks::of_run(run);
    anyhow::ensure!(
        !all.is_empty(),
        "run {run} has no Python process on {} that you may look into; it has ended, or `umbel show {run}` names its hosts",
        umbel_host::hostname()
    );
    let describe = |Stacks { pid, role, text }: &Stacks| match text.trim_end() {
        "" => format!("{role}, process {pid}: it does not answer, and may be stopped"),
        text => format!("{role}, process {pid}:\n{text}"),
    };
    output.print(&all, |all| inert(&Vec::from_iter(all.iter().map(describe)).join("\n\n")))
}

fn render(explanation: &Explanation) -> String {
    let bullets =
        |lines: &[String]| lines.iter().map(|line| format!("\n  - {line}")).collect::<String>();
    let mut sections = vec![explanation.summary.clone() + &bullets(&explanation.facts)];
    if let [first, others @ ..] = &explanation.tracebacks[..] {
        let run = explanation.run.as_ref().map_or("RUN", |run| &run.id);
        let (node, text) = (&first.node, first.text.trim_end().replace('\n', "\n  "));
        let others: String =
            others.iter().map(|other| format!(", and on {}", other.node)).collect();
        sections.push(format!(
            "A ClientApp failed on {node}{others}. `umbel logs {run} --node {node}` has its output:\n  {text}"
        ));
    }
    if !explanation.advice.is_empty() {
        sections.push("What to try:".to_owned() + &bullets(&explanation.advice));
    }
    if !explanation.rounds.is_empty() {
        let first_latest = explanation.rounds.len().saturating_sub(LATEST_ROUNDS);
        let last_training = explanation.rounds.iter().map(|round| round.training).max();
        let rows =
            explanation.rounds.iter().map(|round| round_row(round, last_training)).enumerate();
        let rows = rows.filter(|(place, row)| *place >= first_latest || !row[4].is_empty());
        sections.push(table(
            ["ROUND", "TYPE", "REPLIES", "FROM", "NOT FROM"],
            rows.map(|(_, row)| row),
        ));
    }
    sections.push(event_table(&explanation.events));
    inert(&sections.join("\n\n"))
}

fn round_row(round: &Round, last_training: Option<u32>) -> [String; 5] {
    let (replied, others): (Vec<_>, Vec<_>) =
        round.participants.iter().partition(|p| p.outcome() == MessageOutcome::Replied);
    let name = |p: &umbel_wire::umbel::Participant| p.name.clone().unwrap_or(p.node.clone());
    [
        match round.training > 0 && last_training > Some(1) {
            true => format!("{} (training {})", round.round, round.training),
            false => round.round.to_string(),
        },
        round.r#type.clone(),
        format!("{} of {}", replied.len(), round.participants.len()),
        abridge_to(MOST_NAMED, replied.iter().map(|p| name(p))),
        abridge_to(MOST_NAMED, others.iter().map(|p| format!("{} ({})", name(p), p.outcome()))),
    ]
}

#[derive(clap::Args)]
pub struct EventsArgs {
    /// Only those of this run
    #[arg(long)]
    run: Option<String>,
    /// Only those of this node, by id or name
    #[arg(long)]
    node: Option<String>,
    /// How many of the latest to list; 0 for all
    #[arg(long, default_value_t = 200)]
    limit: u32,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn events(
    EventsArgs { run, node, limit, output, target }: EventsArgs,
) -> anyhow::Result<Status> {
    let (target, run) = match run {
        Some(run) => target.find_run(&run).await.map(|(target, run)| (target, Some(run)))?,
        None => (target.or_latest_job(), None),
    };
    let list = target
        .read(async |api| api.list_events(ListEventsRequest { run, node, limit }).await)
        .await?;
    output.print(&list.events, |events| event_table(events)).map(|()| Status::Completed)
}

fn event_table(events: &[Event]) -> String {
    let rows = events.iter().map(|event| {
        let subject = match (event.subject(), &event.run, &event.node) {
            (Subject::Run, Some(id), _) | (Subject::Node, _, Some(id)) => {
                format!("{} {id}", event.subject())
            }
            _ => event.subject().to_string(),
        };
        [
            local_time(&event.at),
            subject,
            event.kind.map(|kind| kind.to_string()).unwrap_or_default(),
            event.account.clone().unwrap_or(event.actor().to_string()),
            event.cause.clone(),
        ]
    });
    table(["TIME", "SUBJECT", "EVENT", "BY", "CAUSE"], rows)
}
