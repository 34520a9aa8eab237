//! Rows of cells, for people or as CSV for programs and spreadsheets.

pub enum Cell {
    /// From a user, an app or a node.
    Text(String),
    /// Shown in full.
    Exact(String),
    /// Rounded for people.
    Measured(f64),
    Empty,
}

impl Cell {
    pub fn exact(value: impl ToString) -> Self {
        Self::Exact(value.to_string())
    }

    pub fn for_people(self) -> String {
        match self {
            Self::Text(text) | Self::Exact(text) => text,
            Self::Measured(number) if number.fract() == 0.0 && number.abs() < 1e12 => {
                number.to_string()
            }
            Self::Measured(number) if (1e-3..1e6).contains(&number.abs()) => format!("{number:.4}"),
            Self::Measured(number) => format!("{number:.3e}"),
            Self::Empty => "-".to_owned(),
        }
    }

    fn for_csv(self) -> String {
        match self {
            // A spreadsheet would run these as formulas.
            Self::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                format!("'{text}")
            }
            Self::Text(text) | Self::Exact(text) => text,
            Self::Measured(number) => format!("{number:?}"),
            Self::Empty => String::new(),
        }
    }
}

pub struct Sheet {
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

impl Sheet {
    pub fn csv(self) -> csv::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut writer = csv::Writer::from_writer(&mut bytes);
        let header = self.header.into_iter().map(Cell::Text).collect();
        for row in [header].into_iter().chain(self.rows) {
            writer.write_record(row.into_iter().map(Cell::for_csv))?;
        }
        drop(writer);
        Ok(bytes)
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
            vec![text("a,\"b\"\nc"), Cell::exact(-3)],
        ];
        let csv = Sheet { header: vec!["@key".into(), "x".into()], rows }.csv().unwrap();
        assert_eq!(csv, b"'@key,x\n' =1+1,-0.1\n\"a,\"\"b\"\"\nc\",-3\n");
    }
}
