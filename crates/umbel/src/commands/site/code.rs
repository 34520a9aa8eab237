//! Shows an app's code to the person who is to approve it.
//!
//! Its author may want a line to be overlooked. So every character that a terminal would act on or
//! hide is spelled out, and every line of a file has a mark in front that no heading has.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use similar::{ChangeTag, TextDiff};
use umbel_run_state::FabHash;
use umbel_wire::flower::object::digest;

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// After this, the difference is still right, but may not be the shortest.
const DIFF_LIMIT: Duration = Duration::from_secs(2);

pub(super) fn visible(line: &str) -> String {
    let spell = |letter: char| match letter {
        '\t' | '\\' | '\'' | '"' => letter.to_string(),
        other => other.escape_debug().to_string(),
    };
    line.chars().map(spell).collect()
}

/// Whether its first lines name an encoding in which a comment can hold a line end, such as UTF-7.
fn has_odd_encoding(text: &str) -> bool {
    let comments = text.lines().take(2).filter(|line| line.trim_start().starts_with('#'));
    let rests = comments.flat_map(|line| line.split("coding").skip(1));
    rests.filter_map(|rest| rest.strip_prefix([':', '='])).any(|rest| {
        let is_of_name = |it: &char| it.is_ascii_alphanumeric() || "-_.".contains(*it);
        let name = rest.trim_start().chars().take_while(is_of_name);
        let name = String::from_iter(name.filter(char::is_ascii_alphanumeric)).to_lowercase();
        !["ascii", "cp1252", "iso88591", "latin1", "utf8"].contains(&name.as_str())
    })
}

/// With the line ends that Python knows. A file that is no text is one line that says so.
fn text_of(content: &[u8]) -> String {
    let text = str::from_utf8(content).map(|text| text.replace("\r\n", "\n").replace('\r', "\n"));
    text.ok().filter(|text| !has_odd_encoding(text)).unwrap_or_else(|| {
        let hash = FabHash(digest(content));
        format!("(not UTF-8, so it cannot be shown: {} bytes, SHA-256 {hash})", content.len())
    })
}

fn heading(name: &Path, remark: &str) -> String {
    format!("\n=== {}{remark}\n", visible(&name.to_string_lossy()))
}

pub(super) fn whole(files: &Files) -> String {
    let mut shown = String::new();
    for (name, content) in files {
        shown += &heading(name, "");
        for (line, number) in text_of(content).lines().zip(1..) {
            let _ = writeln!(shown, "{number:5}  {}", visible(line));
        }
    }
    shown
}

pub(super) fn changes(old: &Files, new: &Files) -> String {
    let mut shown = String::new();
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let remark = match (old.get(name), new.get(name)) {
            (None, _) => " (new)",
            (_, None) => " (removed)",
            (before, after) if before == after => continue,
            _ => "",
        };
        shown += &heading(name, remark);
        let [before, after] =
            [old, new].map(|it| it.get(name).map_or(String::new(), |it| text_of(it)));
        let diff = TextDiff::configure().timeout(DIFF_LIMIT).diff_lines(&before, &after);
        for hunk in diff.unified_diff().iter_hunks() {
            let _ = writeln!(shown, "{}", hunk.header());
            for change in hunk.iter_changes() {
                let mark = match change.tag() {
                    ChangeTag::Equal => ' ',
                    ChangeTag::Delete => '-',
                    ChangeTag::Insert => '+',
                };
                let _ = writeln!(shown, "{mark}{}", visible(change.value().trim_end_matches('\n')));
            }
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_can_hide_from_its_reader() {
        let source = "a = 'é' # note\rsteal()\x1b[2K\n# \u{202e}x\u{200b}\n=== other.py";
        let shown = whole(&[("app\n.py".into(), source.into())].into());
        let expected = "\n=== app\\n.py\n    1  a = 'é' # note\n    2  steal()\\u{1b}[2K\n    \
                        3  # \\u{202e}x\\u{200b}\n    4  === other.py\n";
        assert_eq!(shown, expected);
    }

    #[test]
    fn a_file_that_python_would_decode_otherwise_is_not_shown_as_text() {
        assert!(text_of(b"#!python\r# coding: utf-7\n# +AAo-steal()").starts_with("(not UTF-8"));
        assert!(text_of(b"# -*- coding: UTF_8 -*-\nx").ends_with("\nx"));
    }

    #[test]
    fn a_difference_names_every_file_that_is_not_the_same() {
        let files =
            |all: &[(&str, &[u8])]| all.iter().map(|&(a, b)| (a.into(), b.into())).collect();
        let old = files(&[("a", b"1\n2\n"), ("gone", b"x"), ("lib", b"\xff"), ("same", b"s")]);
        let new = files(&[("a", b"1\n3\n"), ("empty", b""), ("lib", b"\xfe"), ("same", b"s")]);
        let shown = changes(&old, &new);
        for part in [" 1\n-2\n+3\n", "=== gone (removed)", "=== empty (new)", "+(not UTF-8"] {
            assert!(shown.contains(part), "{part} is not in {shown}");
        }
        assert!(!shown.contains("same"));
    }
}
