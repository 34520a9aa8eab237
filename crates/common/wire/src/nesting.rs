//! Refuses TOML that is nested too deeply, before it is parsed.
//!
//! The parser limits brackets and dotted keys each by itself, but they multiply, and reading the
//! result would overflow the stack. Long keys multiply too, once nested ones are joined with dots.

use toml_parser::{Source, lexer::TokenKind};

const MOST_LEVELS: usize = 32;
const MOST_KEY_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error(
    "a key is nested more than {MOST_LEVELS} levels deep, or is over {MOST_KEY_BYTES} bytes long"
)]
pub struct TooDeep {
    /// Where in the text.
    pub offset: usize,
}

/// The way from a table's header to a value.
#[derive(Clone, Copy, Default)]
struct KeyPath {
    levels: usize,
    bytes: usize,
}

pub fn check(text: &str) -> Result<(), TooDeep> {
    use TokenKind::*;
    // The path at each bracket that is still open.
    let mut open: Vec<KeyPath> = Vec::new();
    let mut path = KeyPath::default();
    // Text that may turn out to be a key or a value, and only a key counts.
    let mut word_bytes = 0;
    let mut is_header = true;
    for token in Source::new(text).lex() {
        match token.kind() {
            Dot => path.levels += 1,
            Equals => (path.bytes, word_bytes, is_header) = (path.bytes + word_bytes, 0, false),
            LeftSquareBracket | LeftCurlyBracket => {
                path.levels += 1;
                open.push(path);
            }
            RightSquareBracket if is_header && word_bytes > MOST_KEY_BYTES => {
                path.bytes = word_bytes
            }
            RightSquareBracket | RightCurlyBracket => _ = open.pop(),
            Newline if open.is_empty() => {
                (path, word_bytes, is_header) = (KeyPath::default(), 0, true)
            }
            Comma => (path, word_bytes) = (open.last().copied().unwrap_or_default(), 0),
            Atom | BasicString | LiteralString | MlBasicString | MlLiteralString => {
                word_bytes += token.span().len();
            }
            Newline | Whitespace | Comment | Eof => {}
        }
        if path.levels > MOST_LEVELS || path.bytes > MOST_KEY_BYTES {
            return Err(TooDeep { offset: token.span().start() });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_and_brackets_count_together() {
        let nested = |times| format!("a = {}1{}", "{b.c.d.e = ".repeat(times), "}".repeat(times));
        assert!(check(&nested(8)).is_ok());
        assert!(check(&nested(9)).is_err());
        assert!(check(&format!("[{}b]", "a.".repeat(40))).is_err());
    }

    #[test]
    fn a_long_key_is_refused_and_a_long_value_is_not() {
        let long = "k".repeat(2000);
        assert!(check(&format!("[{long}]")).is_err());
        assert!(check(&format!("a = {{ {long} = 1 }}")).is_err());
        let many = "[0.5, '...'], ".repeat(500);
        assert!(
            check(&format!("a = ['{long}']\nb = [\n{many}]\nc = {{ d = '{long}', e = 1 }}"))
                .is_ok()
        );
    }
}
