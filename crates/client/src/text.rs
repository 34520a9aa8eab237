//! Makes text from apps and nodes safe to print.

use std::{borrow::Cow, sync::LazyLock};

use regex_lite::{Captures, Regex};

/// Text from apps and nodes must not move the cursor or break a row.
pub fn one_line(text: &str) -> String {
    let mut lines = text.lines();
    let first = inert(lines.next().unwrap_or_default());
    if lines.next().is_some() { first + " …" } else { first }
}

pub fn inert(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}")
}

/// A log keeps its colours, and the carriage returns of progress bars. Any other sequence could
/// retitle the terminal, write to the clipboard, or hide and rewrite earlier lines.
pub fn inert_log(text: &str) -> String {
    // Few lines of a long log have any, and looking for them is far quicker than the pattern.
    let is_suspect = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let lines = text.split_inclusive('\n');
    lines
        .map(|line| if line.contains(is_suspect) { inert_line(line) } else { line.into() })
        .collect()
}

fn inert_line(text: &str) -> Cow<'_, str> {
    static SEQUENCE: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"\x1b\[([0-?]*)[ -/]*([@-~])|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]";
        Regex::new(pattern).expect("the pattern is valid")
    });
    SEQUENCE.replace_all(text, |found: &Captures| match found.get(1).zip(found.get(2)) {
        Some((codes, end)) if end.as_str() == "m" && are_colours(codes.as_str()) => {
            format!("\x1b[{}m", codes.as_str())
        }
        Some(_) => String::new(),
        None => "\u{fffd}".to_owned(),
    })
}

/// Of the codes that style text, 8 conceals it. After 38 or 48, numbers say which colour.
fn are_colours(codes: &str) -> bool {
    let mut codes = codes.split(';').map(|code| format!("0{code}").parse::<u8>());
    while let Some(code) = codes.next() {
        match code {
            Ok(38 | 48) => {
                let count = if codes.next() == Some(Ok(2)) { 3 } else { 1 };
                if codes.by_ref().take(count).any(|number| number.is_err()) {
                    return false;
                }
            }
            Ok(8) | Err(_) => return false,
            Ok(_) => {}
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_colours_and_nothing_else_that_steers_the_terminal() {
        let kept = "\x1b[1;92mINFO\x1b[0m\t\x1b[38;5;8mé\x1b[m 10%\r20%\n";
        assert_eq!(inert_log(kept), kept);
        assert_eq!(inert_log("a\x1b[2J\x1b[1A\x1b[?25l\x1b[1;8m\x1b[>4;2mb"), "ab");
        let steering = "\x1b]52;c;eA==\x07\x1bP\u{9b}2J\x08\x1b";
        assert_eq!(inert_log(steering).replace('\u{fffd}', "?"), "?]52;c;eA==??P?2J??");
    }
}
