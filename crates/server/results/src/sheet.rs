//! Rows of cells, for people, programs, spreadsheets and papers.

use serde::{Serialize, Serializer, ser::SerializeMap};
use umbel_run_state::ConfigValue;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    /// From a user, an app or a node.
    Text(String),
    /// Text of Umbel's own, such as an id or a status.
    Word(String),
    Flag(bool),
    Integer(i64),
    /// Shown in full.
    Float(f64),
    /// Rounded for people.
    Measured(f64),
    /// A mean and its standard deviation, rounded already, and a remark. Only people get these.
    Spread {
        mean: String,
        std: Option<String>,
        remark: String,
    },
    /// The best of its column.
    Best(Box<Cell>),
    Empty,
}

impl From<&ConfigValue> for Cell {
    fn from(value: &ConfigValue) -> Self {
        match value {
            ConfigValue::Bool(flag) => Self::Flag(*flag),
            ConfigValue::Integer(number) => Self::Integer(*number),
            ConfigValue::Float(number) => Self::Float(*number),
            ConfigValue::Text(text) => Self::Text(text.clone()),
        }
    }
}

impl Cell {
    pub fn word(value: impl ToString) -> Self {
        Self::Word(value.to_string())
    }

    pub fn count(count: impl TryInto<i64>) -> Self {
        count.try_into().map_or(Self::Empty, Self::Integer)
    }

    pub fn is_number(&self) -> bool {
        matches!(
            self,
            Self::Integer(_)
                | Self::Float(_)
                | Self::Measured(_)
                | Self::Spread { .. }
                | Self::Best(_)
        )
    }

    pub fn for_people(&self) -> String {
        match self {
            Self::Measured(number) if number.fract() == 0.0 && number.abs() < 1e12 => {
                number.to_string()
            }
            Self::Measured(number) if (1e-3..1e6).contains(&number.abs()) => format!("{number:.4}"),
            Self::Measured(number) => format!("{number:.3e}"),
            Self::Empty => "-".to_owned(),
            other => other.in_full(),
        }
    }

    fn in_full(&self) -> String {
        match self {
            Self::Text(text) | Self::Word(text) => text.clone(),
            Self::Flag(flag) => flag.to_string(),
            Self::Integer(number) => number.to_string(),
            Self::Float(number) | Self::Measured(number) => format!("{number:?}"),
            Self::Spread { mean, std: Some(std), remark } => format!("{mean} ± {std}{remark}"),
            Self::Spread { mean, std: None, remark } => format!("{mean}{remark}"),
            Self::Best(cell) => cell.in_full(),
            Self::Empty => String::new(),
        }
    }

    fn for_csv(&self) -> String {
        match self {
            // A spreadsheet would run these as formulas.
            Self::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                format!("'{text}")
            }
            other => other.in_full(),
        }
    }

    /// JSON, but with the words that Python has for numbers that are not finite.
    pub fn for_python(&self) -> String {
        match *self {
            Self::Float(number) | Self::Measured(number) if number.is_nan() => "NaN".to_owned(),
            Self::Float(number) | Self::Measured(number) if number.is_infinite() => {
                format!("{}Infinity", if number < 0.0 { "-" } else { "" })
            }
            _ => serde_json::to_string(self).expect("a cell is JSON"),
        }
    }
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Flag(flag) => serializer.serialize_bool(flag),
            Self::Integer(number) => serializer.serialize_i64(number),
            Self::Float(number) | Self::Measured(number) => serializer.serialize_f64(number),
            Self::Text(_) | Self::Word(_) | Self::Spread { .. } | Self::Best(_) => {
                self.in_full().serialize(serializer)
            }
            Self::Empty => serializer.serialize_none(),
        }
    }
}

/// A row as an object, with the header's names as its keys.
pub struct NamedRow<'a>(pub &'a [String], pub &'a [Cell]);

impl Serialize for NamedRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        self.0.iter().zip(self.1).try_for_each(|(name, cell)| map.serialize_entry(name, cell))?;
        map.end()
    }
}

/// Whom a sheet is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    People,
    Programs,
}

pub struct Sheet {
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

pub fn csv_lines<'a>(rows: impl IntoIterator<Item = &'a Vec<Cell>>) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.iter().map(Cell::for_csv)).expect("memory takes any write");
    }
    writer.into_inner().expect("memory takes any write")
}

impl Sheet {
    pub fn header_cells(&self) -> Vec<Cell> {
        self.header.iter().cloned().map(Cell::Text).collect()
    }

    pub fn csv(&self) -> Vec<u8> {
        csv_lines([&self.header_cells()].into_iter().chain(&self.rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers() {
        let text = |text: &str| Cell::Text(text.to_owned());
        let rows = vec![
            vec![text(" =1+1"), Cell::Measured(-0.1)],
            vec![text("a,\"b\"\nc"), Cell::Integer(-3)],
        ];
        let csv = Sheet { header: vec!["@key".into(), "x".into()], rows }.csv();
        assert_eq!(csv, b"'@key,x\n' =1+1,-0.1\n\"a,\"\"b\"\"\nc\",-3\n");
    }
}
