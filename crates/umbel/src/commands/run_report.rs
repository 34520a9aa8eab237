//! How a run has gone, in words.

use umbel_wire::umbel::Run;

use crate::output::inert;

/// Something to know about a run.
pub struct Remark {
    /// A word or two, for a list of runs.
    pub mark: String,
    pub sentence: String,
}

/// What makes a run less than whole.
pub fn caveats(run: &Run) -> Vec<Remark> {
    let short = (run.short.as_ref())
        .map(|loss| Remark { mark: "short".into(), sentence: format!("the run is short: {loss}") });
    let errors = run.client_error.as_ref().map(|first| match run.error_replies {
        0 | 1 => Remark { mark: "1 error".into(), sentence: first.clone() },
        count => Remark {
            mark: format!("{count} errors"),
            sentence: format!("{count} replies were errors, and first {first}"),
        },
    });
    let absent = (!run.absent.is_empty()).then(|| Remark {
        mark: format!("{} absent", run.absent.len()),
        sentence: format!("it started without {}", run.absent.join(", ")),
    });
    [short, errors, absent].into_iter().flatten().collect()
}

pub fn verdict(run: &Run) -> String {
    let mut text = format!("run {} {}", run.id, run.status());
    if !run.details.is_empty() {
        text += &format!(": {}", run.details);
    }
    for caveat in caveats(run) {
        text += &format!("\nwarning: {}", caveat.sentence);
    }
    inert(&text)
}

/// How an attempt began. `None` for a first attempt.
pub fn beginning(run: &Run) -> Option<Remark> {
    let Some(from) = &run.resumed else {
        let sentence = format!("it started over, because {}", run.started_over.as_ref()?);
        return Some(Remark { mark: "started over".into(), sentence });
    };
    let nodes = if run.other_nodes.is_some() { " with other nodes" } else { "" };
    Some(Remark {
        mark: format!("resumed after round {}{nodes}", from.round),
        sentence: format!("it was resumed after round {} of run {}{nodes}", from.round, from.run),
    })
}

/// The verdict, and how the attempt began unless the verdict says that.
pub fn report(run: &Run) -> String {
    match beginning(run).filter(|remark| !run.details.contains(&remark.sentence)) {
        Some(remark) => format!("{}\n{}", verdict(run), inert(&remark.sentence)),
        None => verdict(run),
    }
}
