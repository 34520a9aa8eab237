//! `umbel show`.

use std::collections::{BTreeMap, BTreeSet};

use umbel_client::{Status, Target};
use umbel_messages::FromProto;
use umbel_run_state::RunConfig;
use umbel_wire::umbel::{Evidence, Platform, Run, RunRequest};

use super::{metrics::SERVER_APP, run_report::verdict};
use crate::output::{Output, inert, local_time, one_line, table};

const MOST_NAMED: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, or its first digits
    run: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { run, output, target }: Args) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
    let evidence = target.read(async |api| api.get_evidence(RunRequest { run }).await).await?;
    output.print(&evidence, render).map(|()| Status::Completed)
}

fn render(evidence: &Evidence) -> String {
    let run = evidence.run.clone().unwrap_or_default();
    let commit = evidence.checkout.as_ref().map_or("not known".to_owned(), |checkout| {
        format!("{} ({})", checkout.commit, if checkout.dirty { "dirty" } else { "clean" })
    });
    let resumed =
        run.resumed.as_ref().map(|from| format!("after round {} of run {}", from.round, from.run));
    let node_config = evidence.fingerprint.as_ref().and_then(|own| own.node_config.clone());
    let facts = [
        ("app", Some(format!("{} {}", run.app, run.version))),
        ("FAB", Some(run.fab_hash.clone())),
        ("git commit", Some(commit)),
        ("campaign", run.campaign.clone()),
        ("fingerprint", run.fingerprint.clone()),
        ("seed", run.seed.map(|seed| seed.to_string())),
        ("devices", devices(&run)),
        ("nodes", Some(nodes(evidence, &run))),
        ("node config", node_config.filter(|pairs| !pairs.is_empty())),
        ("job", evidence.job.clone()),
        ("resumed", resumed),
        ("other nodes", run.other_nodes.clone()),
        ("started over", run.started_over.as_ref().map(|cause| format!("because {cause}"))),
        ("started", run.started_at.as_deref().map(local_time)),
        ("ended", run.finished_at.as_deref().map(local_time)),
    ];
    let facts =
        facts.into_iter().filter_map(|(name, text)| Some(format!("\n  {name:13}{}", text?)));
    let config = evidence.config.clone().and_then(|config| RunConfig::from_proto(config).ok());
    let config = config.into_iter().flatten().map(|(key, value)| [key, value.to_string()]);

    let mut sections = vec![verdict(&run) + &String::from_iter(facts)];
    sections.push(table(["CONFIG", "VALUE"], config));
    if evidence.platforms.iter().all(|platform| platform.node.is_some()) {
        sections
            .push("Umbel did not start its ServerApp, or that has not said where it ran.".into());
    }
    if !evidence.platforms.is_empty() {
        sections.push(hosts(&evidence.platforms));
        sections.extend(packages(&evidence.platforms));
    }
    inert(&sections.join("\n\n"))
}

fn devices(run: &Run) -> Option<String> {
    let settings = RunConfig::from_proto(run.simulation.as_ref()?.devices.clone()?).ok()?;
    Some(Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}"))).join(" "))
}

fn nodes(evidence: &Evidence, run: &Run) -> String {
    let is_warm = evidence.fingerprint.as_ref().and_then(|own| own.warm);
    let (count, kind, is_warm) = match &run.simulation {
        Some(all) => (
            all.num_supernodes(),
            format!(" simulated by {}", all.engine()),
            all.warm.or(Some(true)),
        ),
        None => (evidence.nodes, String::new(), is_warm),
    };
    format!("{count}{kind}{}", if is_warm == Some(true) { ", with --runner warm" } else { "" })
}

fn name(platform: &Platform) -> &str {
    platform.node.as_deref().unwrap_or(SERVER_APP)
}

fn hosts(platforms: &[Platform]) -> String {
    let mut rows = Vec::from_iter(platforms.iter().map(|platform| {
        let mut counts = BTreeMap::new();
        platform.gpus.iter().for_each(|model| *counts.entry(model).or_insert(0) += 1);
        let gpus: Vec<_> =
            counts.iter().map(|(model, count)| format!("{count} × {model}")).collect();
        let or_dash = |text: Option<String>| text.unwrap_or("-".to_owned());
        [
            name(platform).to_owned(),
            platform.host.clone(),
            or_dash(platform.job.clone()),
            platform.python.clone(),
            or_dash((!gpus.is_empty()).then(|| gpus.join("; "))),
            or_dash(platform.cuda_visible_devices.as_ref().map(|devices| format!("{devices:?}"))),
        ]
    }));
    // The workers of a group are often alike.
    rows.dedup();
    table(["WHO", "HOST", "JOB", "PYTHON", "GPUS", "CUDA_VISIBLE_DEVICES"], rows)
}

/// One list for all that have the same.
fn packages(platforms: &[Platform]) -> Vec<String> {
    let mut lists: Vec<(&BTreeMap<_, _>, BTreeSet<&str>)> = Vec::new();
    for platform in platforms {
        match lists.iter_mut().find(|(known, _)| **known == platform.packages) {
            Some((_, names)) => _ = names.insert(name(platform)),
            None => lists.push((&platform.packages, [name(platform)].into())),
        }
    }
    let section = |(versions, names): (&BTreeMap<String, String>, BTreeSet<&str>)| {
        let more = if names.len() > MOST_NAMED { " and more" } else { "" };
        let names: Vec<_> = names.into_iter().take(MOST_NAMED).collect();
        let pin = |(name, version)| format!("\n  {}", one_line(&format!("{name}=={version}")));
        let pins: String = versions.iter().map(pin).collect();
        format!("Packages of {}{more}:{pins}", names.join(", "))
    };
    lists.into_iter().map(section).collect()
}
