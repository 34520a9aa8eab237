//! Prints a sheet in the format that was asked for.

use std::io::{self, Write};

use serde::Serialize;
use umbel_results::{Cell, NamedRow, Readers, Sheet, csv_lines};

use crate::output::table_of;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum SheetFormat {
    Table,
    Csv,
    Json,
    Markdown,
    Latex,
    /// For the Python package: the columns of CSV, with each row as a line of typed values.
    #[value(hide = true)]
    Frame,
}

#[derive(Clone, Copy, clap::Args)]
pub struct SheetOutput {
    /// How to print the result
    #[arg(long, value_enum, default_value_t = SheetFormat::Table, help_heading = "Output")]
    pub format: SheetFormat,
}

pub fn table(Sheet { header, rows }: &Sheet) -> String {
    table_of(header, rows.iter().map(|row| row.iter().map(Cell::for_people)))
}

impl SheetOutput {
    pub fn readers(self) -> Readers {
        match self.format {
            SheetFormat::Table | SheetFormat::Markdown | SheetFormat::Latex => Readers::People,
            SheetFormat::Csv | SheetFormat::Json | SheetFormat::Frame => Readers::Programs,
        }
    }

    /// For a result that has a shape of its own in JSON.
    pub fn print(self, json: &impl Serialize, sheet: impl FnOnce() -> Sheet) -> anyhow::Result<()> {
        match self.format {
            SheetFormat::Json => {
                Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(json)?)?)
            }
            _ => self.print_sheet(sheet()),
        }
    }

    pub fn print_sheet(self, Sheet { header, rows }: Sheet) -> anyhow::Result<()> {
        let mut printer = self.printer(header)?;
        printer.add(rows)?;
        printer.finish()
    }

    pub fn printer(self, header: Vec<String>) -> anyhow::Result<SheetPrinter> {
        let sheet = Sheet { header, rows: Vec::new() };
        let mut printer = SheetPrinter { format: self.format, sheet, has_rows: false };
        match self.format {
            SheetFormat::Csv | SheetFormat::Frame => {
                printer.add(vec![printer.sheet.header_cells()])?
            }
            SheetFormat::Json => write!(io::stdout(), "[")?,
            SheetFormat::Table | SheetFormat::Markdown | SheetFormat::Latex => {}
        }
        Ok(printer)
    }
}

/// Prints rows for programs as they come, since a campaign can have millions.
pub struct SheetPrinter {
    format: SheetFormat,
    sheet: Sheet,
    has_rows: bool,
}

impl SheetPrinter {
    pub fn add(&mut self, rows: Vec<Vec<Cell>>) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        match self.format {
            SheetFormat::Csv => bytes = csv_lines(&rows),
            SheetFormat::Frame => {
                for row in rows {
                    let cells: Vec<_> = row.iter().map(Cell::for_python).collect();
                    writeln!(bytes, "[{}]", cells.join(","))?;
                }
            }
            SheetFormat::Json => {
                for row in rows {
                    let comma = if std::mem::replace(&mut self.has_rows, true) { "," } else { "" };
                    let object = serde_json::to_string(&NamedRow(&self.sheet.header, &row))?;
                    write!(bytes, "{comma}\n  {object}")?;
                }
            }
            SheetFormat::Table | SheetFormat::Markdown | SheetFormat::Latex => {
                self.sheet.rows.extend(rows)
            }
        }
        Ok(io::stdout().write_all(&bytes)?)
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let rest = match self.format {
            SheetFormat::Csv | SheetFormat::Frame => String::new(),
            SheetFormat::Json => "\n]\n".to_owned(),
            SheetFormat::Table => table(&self.sheet) + "\n",
            SheetFormat::Markdown => self.sheet.markdown(),
            SheetFormat::Latex => self.sheet.latex(),
        };
        Ok(io::stdout().write_all(rest.as_bytes())?)
    }
}
