//! A CSV file as spreadsheets save it in any language.

use std::{collections::BTreeMap, fmt::Display};

use crate::PARTITION;

pub(crate) struct Row {
    line: usize,
    cells: csv::StringRecord,
}

pub(crate) struct Spreadsheet {
    name: String,
    /// Lower case, with hyphens between words.
    header: Vec<String>,
    header_line: usize,
    rows: Vec<Row>,
    has_decimal_commas: bool,
}

/// Whether the text reads as a number with this separator between its thousands, as in `1,500`.
fn may_group_thousands(text: &str, separator: char) -> bool {
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    text.split_once(separator).is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && is_digits(first)
            && rest.split(separator).all(|group| group.len() == 3 && is_digits(group))
    })
}

impl Spreadsheet {
    pub fn read(name: &str, text: &str) -> Result<Self, String> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let is_blank =
            |line: &str| line.starts_with("sep=") || !line.contains(char::is_alphanumeric);
        let first = text.lines().find(|line| !is_blank(line)).unwrap_or_default();
        let separator = [b',', b';', b'\t'].into_iter().find(|it| first.as_bytes().contains(it));
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(separator.unwrap_or(b','))
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let mut rows = Vec::new();
        for cells in reader.records() {
            let cells = cells.map_err(|error| format!("{name}: {error}"))?;
            // The reader's position lies before the empty lines that it has skipped.
            let (line, byte) = cells.position().map_or((1, 0), |at| (at.line(), at.byte()));
            let skipped = text.as_bytes()[byte as usize..].iter().take_while(|&&it| it == b'\n');
            if cells.iter().any(|cell| !cell.is_empty()) && !cells[0].starts_with("sep=") {
                rows.push(Row { line: line as usize + skipped.count(), cells });
            }
        }
        if rows.len() < 2 {
            return Err(format!("{name} needs a row of column names, and rows below that"));
        }
        let top = rows.remove(0);
        let header = top.cells.iter().map(|name| name.to_lowercase().replace([' ', '_'], "-"));
        let has_point = |cell: &str| {
            cell.contains('.') && cell.parse::<f64>().is_ok() && !may_group_thousands(cell, '.')
        };
        let has_points = rows.iter().flat_map(|row| &row.cells).any(has_point);
        let is_decimal = |cell: &str| {
            cell.contains(',')
                && cell.replace(',', ".").parse::<f64>().is_ok()
                && (separator == Some(b';') && !has_points || !may_group_thousands(cell, ','))
        };
        let sheet = Self {
            name: name.to_owned(),
            header: header.collect(),
            header_line: top.line,
            has_decimal_commas: rows.iter().flat_map(|row| &row.cells).any(is_decimal),
            rows,
        };
        sheet.check_shape().map(|()| sheet)
    }

    fn check_shape(&self) -> Result<(), String> {
        if let Some((_, twice)) =
            self.columns().find(|&(at, name)| self.place_of(name).ok() != Some(at))
        {
            return Err(self.mistake_in_header(format!("there are two columns `{twice}`")));
        }
        // pandas writes its index as a first column without a name.
        let is_stray = |(at, cell): (usize, &str)| {
            at > 0 && !cell.is_empty() && self.header.get(at).is_none_or(String::is_empty)
        };
        match self.rows.iter().find(|row| row.cells.iter().enumerate().any(is_stray)) {
            Some(row) => {
                Err(self.mistake(row, "this row has more cells than there are column names"))
            }
            None => Ok(()),
        }
    }

    /// Those that have a name, with their places.
    pub fn columns(&self) -> impl Iterator<Item = (usize, &str)> {
        self.header.iter().map(String::as_str).enumerate().filter(|(_, name)| !name.is_empty())
    }

    pub fn place_of(&self, column: &str) -> Result<usize, String> {
        let place = self.header.iter().position(|name| name == column);
        place.ok_or_else(|| self.mistake_in_header(format!("there is no column `{column}`")))
    }

    /// The rows of each partition, from 0 and without a gap.
    pub fn by_partition(&self) -> Result<Vec<Vec<&Row>>, String> {
        let (column, mut all) = (self.place_of(PARTITION)?, BTreeMap::<_, Vec<_>>::new());
        for row in &self.rows {
            let number = self.number(row, column)?.filter(|it| *it >= 0.0 && it.fract() == 0.0);
            let number =
                number.ok_or_else(|| self.mistake(row, "a partition is a whole number from 0"))?;
            all.entry(number as usize).or_default().push(row);
        }
        let checked =
            all.into_iter().enumerate().map(|(expected, (found, rows))| match found == expected {
                true => Ok(rows),
                false => Err(self.mistake(
                    rows[0],
                    format!("partition {expected} is missing before partition {found}"),
                )),
            });
        checked.collect()
    }

    pub fn text<'r>(&self, row: &'r Row, column: usize) -> &'r str {
        row.cells.get(column).unwrap_or_default()
    }

    /// `None` for an empty cell.
    pub fn number(&self, row: &Row, column: usize) -> Result<Option<f64>, String> {
        let cell = self.text(row, column);
        if may_group_thousands(cell, if self.has_decimal_commas { '.' } else { ',' }) {
            let why =
                format!("`{cell}` may have a separator of thousands; save the numbers without one");
            return Err(self.mistake(row, why));
        }
        let (digits, unit) =
            cell.strip_suffix('%').map_or((cell, 1.0), |it| (it.trim_end(), 100.0));
        match digits.replace(',', ".").parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(Some(number / unit)),
            _ if cell.is_empty() => Ok(None),
            _ => Err(self.mistake(row, format!("`{cell:.80}` is not a number"))),
        }
    }

    pub fn mistake(&self, row: &Row, text: impl Display) -> String {
        format!("{}, line {}: {text}", self.name, row.line)
    }

    pub fn mistake_in_header(&self, text: impl Display) -> String {
        format!("{}, line {}: {text}", self.name, self.header_line)
    }

    /// Names its last line.
    pub fn end(&self) -> String {
        format!("{}, line {}", self.name, self.rows.last().map_or(self.header_line, |row| row.line))
    }
}
