//! Prints a sheet in the format that was asked for.

use std::io::{
    Write, {self},
};

use serde::Serialize;
use umbel_campaign::{Cell, Sheet};

use crate::output::table_of;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum SheetFormat {
    Table,
    Csv,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct SheetOutput {
    /// How to print the result
    #[arg(long, value_enum, default_value_t = SheetFormat::Table, help_heading = "Output")]
    pub format: SheetFormat,
}

pub fn table(Sheet { header, rows }: Sheet) -> String {
    table_of(header, rows.into_iter().map(|row| row.into_iter().map(Cell::for_people)))
}

impl SheetOutput {
    pub fn print(self, json: &impl Serialize, sheet: impl FnOnce() -> Sheet) -> anyhow::Result<()> {
        let bytes = match self.format {
            SheetFormat::Table => (table(sheet()) + "\n").into_bytes(),
            SheetFormat::Csv => sheet().csv()?,
            SheetFormat::Json => (serde_json::to_string_pretty(json)? + "\n").into_bytes(),
        };
        Ok(io::stdout().write_all(&bytes)?)
    }
}
