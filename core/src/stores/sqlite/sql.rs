//! Small tools for SQL text: quoting, running a query, and splitting a statement into tokens.
//!
//! Every name from a database reaches a statement through [`quoted`] or [`literal`].

use rusqlite::{Connection, Row};

pub(super) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn joined(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

pub(super) fn is_among(word: &str, words: &[&str]) -> bool {
    words.iter().any(|other| word.eq_ignore_ascii_case(other))
}

/// Whether every connection has this collation.
pub(super) fn is_built_in(collation: &str) -> bool {
    is_among(collation, &["BINARY", "NOCASE", "RTRIM"])
}

/// Runs a query that is not worth caching, and returns all its rows.
pub(super) fn query<T>(
    connection: &Connection,
    sql: &str,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    connection.prepare(sql)?.query_map([], read)?.collect()
}

/// Runs a frequent query that gives one number.
pub(super) fn number(connection: &Connection, sql: &str) -> rusqlite::Result<i64> {
    (connection.prepare_cached(sql)?).query_row([], |row| row.get(0))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenKind {
    /// A keyword, a bare name, or digits.
    Word,
    QuotedName,
    String,
    /// Any other one character.
    Symbol,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) kind: TokenKind,
    pub(super) text: &'a str,
    /// Whether a space or a comment comes before it.
    pub(super) is_spaced: bool,
}

impl Token<'_> {
    /// Whether it is one of these keywords or symbols.
    pub(super) fn is(&self, texts: &[&str]) -> bool {
        is_among(self.text, texts)
    }

    /// The name that it stands for, if it can be one.
    pub(super) fn name(&self) -> Option<String> {
        match self.kind {
            TokenKind::Word => Some(self.text.to_owned()),
            TokenKind::QuotedName => {
                let (quote, inside) = self.text[..self.text.len() - 1].split_at(1);
                Some(match quote {
                    "[" => inside.to_owned(),
                    _ => inside.replace(&quote.repeat(2), quote),
                })
            }
            TokenKind::String | TokenKind::Symbol => None,
        }
    }
}

/// Leaves out the comments. Returns `None` if a quote is not closed.
pub(super) fn tokens(mut sql: &str) -> Option<Vec<Token<'_>>> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_$".contains(c) || !c.is_ascii();
    let (mut tokens, mut is_spaced) = (Vec::new(), false);
    while let Some(first) = sql.chars().next() {
        let comment = |end: &str| {
            sql[2..]
                .find(end)
                .map_or(sql.len(), |at| at + 2 + end.len())
        };
        let (kind, len) = match first {
            _ if first.is_ascii_whitespace() => (None, 1),
            '-' if sql.starts_with("--") => (None, comment("\n")),
            '/' if sql.starts_with("/*") => (None, comment("*/")),
            '\'' => (Some(TokenKind::String), quoted_len(sql, first)?),
            '"' | '`' => (Some(TokenKind::QuotedName), quoted_len(sql, first)?),
            '[' => (Some(TokenKind::QuotedName), sql.find(']')? + 1),
            _ if is_in_word(first) => {
                let len = sql.find(|c| !is_in_word(c)).unwrap_or(sql.len());
                (Some(TokenKind::Word), len)
            }
            _ => (Some(TokenKind::Symbol), 1),
        };
        let (text, rest) = sql.split_at(len);
        tokens.extend(kind.map(|kind| Token {
            kind,
            text,
            is_spaced,
        }));
        (sql, is_spaced) = (rest, kind.is_none());
    }
    Some(tokens)
}

/// A doubled quote stands for itself.
fn quoted_len(sql: &str, quote: char) -> Option<usize> {
    let mut len = 0;
    while sql[len..].starts_with(quote) {
        len += sql[len + 1..].find(quote)? + 2;
    }
    Some(len)
}
