//! What `umbel metrics` lists, each reply's numbers and the ServerApp's own, and a run's curves.

use std::collections::BTreeMap;

use umbel_coordinator::store_fault;
use umbel_results::rounds::Rounds;
use umbel_run_state::{Metric, Metrics};
use umbel_wire::{
    Fault,
    umbel::{CurveList, MetricList, Numbers, RoundMetrics, RunRequest},
};

use super::{Extent, attempts::stretches, reading::ROWS_AT_ONCE};
use crate::{access::Caller, runs::run_id, why::node_names};

fn fill(row: &mut RoundMetrics, values: Metrics) {
    for (key, metric) in values {
        match metric {
            Metric::One(value) => _ = row.values.insert(key, value),
            Metric::Many(values) => _ = row.lists.insert(key, Numbers { values }),
        }
    }
}

pub async fn list(caller: Caller, request: RunRequest) -> Result<MetricList, Fault> {
    let (coordinator, history) = (&caller.coordinator, caller.coordinator.history());
    let record = coordinator.run(run_id(&request.run)?).await?.record;
    let (run, name_of) = (record.id, node_names(coordinator, &record).await?);
    let mut rows = Vec::new();
    for stretch in stretches(coordinator, run).await? {
        let trainings = history.trainings(stretch.run).await.map_err(store_fault)?;
        let (mut rounds, mut from) = (Rounds::new(&trainings, stretch.after), 0);
        while let replies =
            history.messages_from(stretch.run, from, ROWS_AT_ONCE).await.map_err(store_fault)?
            && !replies.is_empty()
        {
            for reply in replies {
                let (position, record) = (rounds.add(&reply), reply.metrics);
                from = record.seq + 1;
                if record.values.is_empty() {
                    continue;
                }
                let mut row = RoundMetrics {
                    training: position.training,
                    round: position.round,
                    r#type: record.kind,
                    node: Some(record.node.to_string()),
                    name: name_of(record.node),
                    collected: Some(reply.collected),
                    ..RoundMetrics::default()
                };
                fill(&mut row, record.values);
                rows.extend(stretch.has(position).then_some(row));
            }
        }
    }
    // A resumed run reports the app's own figures of all rounds.
    let mut places = BTreeMap::new();
    let own = history.figures(run).await.map_err(store_fault)?;
    for record in own.into_iter().filter(|record| record.source != umbel_results::costs::SOURCE) {
        let (training, round) = (record.training, record.round);
        let place = *places.entry((training, round, record.source.clone())).or_insert_with(|| {
            rows.push(RoundMetrics {
                training,
                round,
                r#type: record.source,
                ..RoundMetrics::default()
            });
            rows.len() - 1
        });
        fill(&mut rows[place], record.values);
    }
    rows.sort_by_key(|row| (row.training, row.round));
    Ok(MetricList { rows })
}

pub async fn curves(caller: Caller, request: RunRequest) -> Result<CurveList, Fault> {
    let run = caller.coordinator.run(run_id(&request.run)?).await?.record.id;
    Ok(super::read(&caller.coordinator, run, Extent::Whole).await?.into_curves())
}
