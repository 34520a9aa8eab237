//! The dashboard as one HTML file that needs no other, so that a report can be the same page.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::STANDARD};

const STYLE: &str = include_str!("../../page/style.css");
const SCRIPT: &str = concat!(
    "'use strict';\n",
    include_str!("../../page/dom.js"),
    include_str!("../../page/format.js"),
    include_str!("../../page/api.js"),
    include_str!("../../page/plot.js"),
    include_str!("../../page/axes.js"),
    include_str!("../../page/charts.js"),
    include_str!("../../page/timeline.js"),
    include_str!("../../page/parts.js"),
    include_str!("../../page/overview.js"),
    include_str!("../../page/nodes.js"),
    include_str!("../../page/runs.js"),
    include_str!("../../page/campaigns.js"),
    include_str!("../../page/sweep.js"),
    include_str!("../../page/results.js"),
    include_str!("../../page/search.js"),
    include_str!("../../page/campaign.js"),
    include_str!("../../page/main.js"),
);

fn allow(source: &str) -> String {
    format!("'sha256-{}'", STANDARD.encode(digest(&SHA256, source.as_bytes())))
}

fn assemble(data: &str) -> String {
    // Nothing but these two runs or styles, whatever a name or a log holds.
    let policy = format!(
        "default-src 'none'; script-src {}; style-src {}; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
        allow(SCRIPT),
        allow(STYLE)
    );
    format!(
        include_str!("../../page/index.html"),
        policy = policy,
        style = STYLE,
        data = data,
        script = SCRIPT
    )
}

/// The page that reads from its server.
pub fn page() -> &'static str {
    static PAGE: LazyLock<String> = LazyLock::new(|| assemble("null"));
    &PAGE
}

/// A campaign's page, with the answers that it would ask its server for.
pub fn report(views: &serde_json::Value) -> String {
    // In JSON it occurs only within strings, where it could end the element.
    assemble(&views.to_string().replace('<', "\\u003c"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_a_report_cannot_end_its_element() {
        let report = report(&"</script><script>alert(1)//".into());
        assert_eq!(report.matches("</script>").count(), page().matches("</script>").count());
    }
}
