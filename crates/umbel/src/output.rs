//! Tables for people and JSON for scripts.

use std::io::{self, Write};

use chrono::{DateTime, Local, Utc};
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;
pub use umbel_client::text::{inert, one_line};
use umbel_run_state::HumanDuration;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(long, global = true, value_enum, default_value_t = Format::Table, help_heading = "Output")]
    pub format: Format,
}

impl Output {
    pub fn print<T: Serialize>(
        self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let text = match self.format {
            Format::Table => for_people(value),
            Format::Json => serde_json::to_string_pretty(value)?,
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_of(header, rows)
}

pub fn table_of(
    header: impl IntoIterator<Item: AsRef<str>>,
    rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header.into_iter().map(|cell| one_line(cell.as_ref())));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn parse(time: &str) -> Option<DateTime<Utc>> {
    time.parse().ok()
}

pub fn local_time(time: &str) -> String {
    parse(time)
        .map(|time| time.with_timezone(&Local).format("%F %T").to_string())
        .unwrap_or_default()
}

/// From `start` to `end`, or to now.
pub fn elapsed(start: Option<&str>, end: Option<&str>) -> String {
    let end = end.and_then(parse).unwrap_or_else(Utc::now);
    let span = start
        .and_then(parse)
        .map(|start| HumanDuration((end - start).to_std().unwrap_or_default()));
    span.map_or("-".to_owned(), |span| span.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_on_its_row_and_cannot_steer_the_terminal() {
        let text = table(["A", "B"], [["\x1b[2Jx\nsecond".to_owned(), "b".to_owned()]]);
        assert_eq!(text.lines().count(), 2);
        assert!(text.ends_with("\u{fffd}[2Jx …  b"), "{text}");
    }
}
