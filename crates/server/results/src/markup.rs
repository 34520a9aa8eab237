//! A sheet as a table in Markdown or LaTeX, in which users' text stays text.

use crate::{Cell, Sheet};

/// A line break would end the row.
fn on_one_line(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|letter| if letter.is_control() { ' ' } else { letter })
}

fn markdown_cell(cell: &Cell) -> String {
    if let Cell::Best(cell) = cell {
        return format!("**{}**", markdown_cell(cell));
    }
    let mut escaped = String::new();
    for letter in on_one_line(&cell.for_people()) {
        escaped.extend(r"\`*_[]<>|&~$".contains(letter).then_some('\\'));
        escaped.push(letter);
    }
    escaped
}

fn latex_text(text: &str) -> String {
    let mut escaped = String::new();
    for letter in on_one_line(text) {
        match letter {
            '#' | '$' | '%' | '&' | '_' | '{' | '}' => escaped.extend(['\\', letter]),
            '\\' => escaped += r"\textbackslash{}",
            '~' => escaped += r"\textasciitilde{}",
            '^' => escaped += r"\textasciicircum{}",
            '<' => escaped += r"\textless{}",
            '>' => escaped += r"\textgreater{}",
            '|' => escaped += r"\textbar{}",
            // At a row's start, these would be arguments of the command before them.
            '[' | '*' => escaped.extend(['{', letter, '}']),
            // Two would become a dash.
            '-' if escaped.ends_with('-') => escaped += "{}-",
            other => escaped.push(other),
        }
    }
    escaped
}

fn latex_number(number: &str) -> String {
    match number.split_once('e') {
        Some((digits, power)) => format!(r"{digits} \times 10^{{{power}}}"),
        None => number.replace("inf", r"\infty").replace("NaN", r"\mathrm{NaN}"),
    }
}

fn latex_cell(cell: &Cell) -> String {
    match cell {
        Cell::Spread { mean, std, remark } => {
            let numbers: Vec<_> = [mean].into_iter().chain(std).map(|n| latex_number(n)).collect();
            format!("${}${}", numbers.join(r" \pm "), latex_text(remark))
        }
        Cell::Best(cell) => format!(r"{{\bfseries\boldmath {}}}", latex_cell(cell)),
        number if number.is_number() => format!("${}$", latex_number(&number.for_people())),
        Cell::Empty => "--".to_owned(),
        text => latex_text(&text.for_people()),
    }
}

impl Sheet {
    fn is_of_numbers(&self, column: usize) -> bool {
        self.rows.iter().any(|row| row[column].is_number())
    }

    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let row = |row: &Vec<Cell>| line(row.iter().map(markdown_cell).collect());
        let rules = (0..self.header.len())
            .map(|column| if self.is_of_numbers(column) { "---:" } else { "---" }.to_owned());
        row(&self.header_cells())
            + &line(rules.collect())
            + &String::from_iter(self.rows.iter().map(row))
    }

    pub fn latex(&self) -> String {
        let row = |row: &Vec<Cell>| {
            row.iter().map(latex_cell).collect::<Vec<_>>().join(" & ") + " \\\\\n"
        };
        let columns: String = (0..self.header.len())
            .map(|column| if self.is_of_numbers(column) { 'r' } else { 'l' })
            .collect();
        format!(
            "% Needs \\usepackage{{booktabs}}.\n\\begin{{tabular}}{{{columns}}}\n\\toprule\n{}\\midrule\n{}\\bottomrule\n\\end{{tabular}}\n",
            row(&self.header_cells()),
            String::from_iter(self.rows.iter().map(row)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sheet() -> Sheet {
        let spread = |mean: &str, std: &str, remark: &str| Cell::Spread {
            mean: mean.into(),
            std: Some(std.into()),
            remark: remark.into(),
        };
        let rows = vec![
            vec![Cell::Text("[a|b]\n\\input{x} 5% & --$".into()), spread("0.912", "0.004", "")],
            vec![Cell::Empty, spread("-1.20e-5", "NaN", "*")],
        ];
        Sheet { header: vec!["my_key".into(), "<b>".into()], rows }
    }

    #[test]
    fn markdown_keeps_text_in_its_cell() {
        let expected = [
            r"| my\_key | \<b\> |",
            r"| --- | ---: |",
            r"| \[a\|b\] \\input{x} 5% \& --\$ | 0.912 ± 0.004 |",
            r"| - | -1.20e-5 ± NaN\* |",
        ];
        assert_eq!(sheet().markdown().lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn latex_runs_no_command_of_a_user() {
        let expected = [
            r"\begin{tabular}{lr}",
            r"\toprule",
            r"my\_key & \textless{}b\textgreater{} \\",
            r"\midrule",
            r"{[}a\textbar{}b] \textbackslash{}input\{x\} 5\% \& -{}-\$ & $0.912 \pm 0.004$ \\",
            r"-- & $-1.20 \times 10^{-5} \pm \mathrm{NaN}${*} \\",
        ];
        assert_eq!(sheet().latex().lines().skip(1).take(6).collect::<Vec<_>>(), expected);
    }
}
