//! How a trigger finds the row that `REPLACE` is about to delete, since that fires no trigger
//! itself.
//!
//! It looks the new row up in each unique index, before the write. That must never fail, so only
//! expressions that cannot fail are evaluated. For any other index there is no [`ConflictSearch`],
//! and the drain counts the table's rows instead.

use std::collections::BTreeSet;

use super::sql::{self, Token, TokenKind, is_among, is_built_in, joined, quoted};
use super::table::{Table, UniqueIndex};

/// These give a result for any argument, and compare none, so a column's affinity plays no part.
const FUNCTIONS: &[&str] = &[
    "coalesce", "hex", "ifnull", "length", "lower", "ltrim", "replace", "rtrim", "substr", "trim",
    "upper",
];
const IN_ANY_EXPRESSION: &[&str] = &[
    "(", ")", ",", "|", "+", "-", "*", "/", "%", "collate", "null",
];
/// A partial index's condition is evaluated only on stored rows, so it may compare.
const IN_A_CONDITION: &[&str] = &[
    "=", "<", ">", "!", "and", "or", "not", "is", "in", "between", "isnull", "notnull", "true",
    "false",
];

/// Before 3.46, SQLite's parser has a stack of 100, and a trigger that overflows it makes the whole
/// database unreadable. The trigger's own clauses take about 30, and a nested call 5.
const MAX_PARSER_DEPTH: usize = 55;
/// Each term makes the search's condition deeper, and SQLite limits that too.
const MAX_TERMS: usize = 64;

/// The search for the stored row that the row `NEW` would displace.
pub(super) struct ConflictSearch {
    /// A condition on the stored row, whose columns are not qualified.
    pub(super) condition: String,
    /// The ordinals of the columns that it reads.
    pub(super) columns: BTreeSet<usize>,
    /// Conditions on `NEW` under which the search says nothing, since a default may replace a NULL.
    pub(super) doubts: Vec<String>,
}

impl ConflictSearch {
    /// The search for a row with the same rowid, which a statement can set even if the table has
    /// another key.
    pub(super) fn of_rowid(table: &Table) -> Option<Self> {
        let ordinal = table.rowid.filter(|_| !table.is_keyed_by_rowid())?;
        Some(Self {
            condition: format!("{0} = NEW.{0}", table.selected[ordinal]),
            columns: [ordinal].into(),
            doubts: Vec::new(),
        })
    }

    /// Whether two rows with different keys can conflict in `index`.
    pub(super) fn is_possible(table: &Table, index: &UniqueIndex) -> bool {
        !table.key.iter().all(|&ordinal| {
            (index.terms.iter())
                .any(|term| term.column == Some(ordinal) && is_among(&term.collation, &["BINARY"]))
        })
    }

    /// `definition` is the index's statement, unless it belongs to a constraint of the table.
    pub(super) fn of_index(
        table: &Table,
        index: &UniqueIndex,
        definition: Option<&str>,
    ) -> Option<Self> {
        let tokens = sql::tokens(definition.unwrap_or_default())?;
        let (expressions, filter) = split_index(&tokens);
        let mut parts = expressions.iter().chain([&filter]);
        if index.terms.len() > MAX_TERMS || parts.any(|part| is_too_deep(part)) {
            return None;
        }
        let (mut columns, mut conditions) = (BTreeSet::new(), Vec::new());
        for (number, term) in index.terms.iter().enumerate() {
            let mut side = |prefix: &str| match term.column {
                Some(ordinal) => {
                    columns.insert(ordinal);
                    Some(format!("{prefix}{}", table.selected.get(ordinal)?))
                }
                None => rewrite(table, expressions.get(number)?, prefix, &[], &mut columns),
            };
            let (stored, new) = (side("")?, side("NEW.")?);
            let collation = Some(&term.collation).filter(|name| is_built_in(name))?;
            conditions.push(format!("({stored}) COLLATE {collation} = ({new})"));
        }
        let mut doubts = Vec::new();
        for &ordinal in &columns {
            if table.columns.get(ordinal)?.replaces_null {
                doubts.push(format!("NEW.{} IS NULL", table.selected[ordinal]));
            }
        }
        conditions.extend(doubts.iter().map(|doubt| format!("NOT {doubt}")));
        if !filter.is_empty() {
            let filter = rewrite(table, filter, "", IN_A_CONDITION, &mut columns)?;
            conditions.push(format!("({filter})"));
        }
        // Before the write, neither a rowid that SQLite chooses nor a generated column is known.
        let is_known = |&at: &usize| Some(at) != table.rowid && !table.columns[at].is_generated;
        columns.iter().all(is_known).then(|| Self {
            condition: joined(conditions, " AND "),
            columns,
            doubts,
        })
    }
}

/// Returns the terms of `CREATE INDEX` without their directions, and the condition after `WHERE`.
fn split_index<'a, 't>(tokens: &'a [Token<'t>]) -> (Vec<&'a [Token<'t>]>, &'a [Token<'t>]) {
    let (mut terms, mut depth, mut start) = (Vec::new(), 0, 0);
    for (at, token) in tokens.iter().enumerate() {
        if depth == 1 && token.is(&[",", ")"]) {
            terms.push(match &tokens[start..at] {
                [term @ .., last] if last.is(&["asc", "desc"]) => term,
                term => term,
            });
            if token.is(&[")"]) {
                return (terms, tokens.get(at + 2..).unwrap_or_default());
            }
        }
        depth += i32::from(token.is(&["("])) - i32::from(token.is(&[")"]));
        if depth == 1 && token.is(&["(", ","]) {
            start = at + 1;
        }
    }
    (terms, &[])
}

/// Whether a parser might have too much of an expression on its stack at once. It holds at most the
/// tokens of each argument that is unfinished, and four items for the list that each is in.
fn is_too_deep(tokens: &[Token<'_>]) -> bool {
    let (mut depth, mut lists) = (0, Vec::new());
    tokens.iter().any(|token| {
        depth = match token.text {
            "(" => {
                lists.push(depth);
                depth + 4
            }
            "," => lists.last().map_or(depth, |outside| outside + 4),
            ")" => lists.pop().map_or(depth, |outside| outside + 1),
            _ => depth + 1,
        };
        depth > MAX_PARSER_DEPTH
    })
}

/// Writes an expression again with `prefix` before each column, and adds those to `columns`.
/// Returns `None` at any token that is not known to be safe.
fn rewrite(
    table: &Table,
    tokens: &[Token<'_>],
    prefix: &str,
    also_allowed: &[&str],
    columns: &mut BTreeSet<usize>,
) -> Option<String> {
    let is_number = |token: &Token<'_>| token.text.starts_with(|c: char| c.is_ascii_digit());
    let mut sql = String::new();
    for (at, token) in tokens.iter().enumerate() {
        let (before, after) = (tokens[..at].last(), tokens.get(at + 1));
        let joined_to = before.filter(|_| !token.is_spaced);
        sql.extend(token.is_spaced.then_some(' '));
        let is_safe = match token.kind {
            // These are a blob's digits, and the operator `->`.
            TokenKind::String => joined_to.is_none_or(|before| before.kind == TokenKind::Symbol),
            _ if token.is(&[">"]) && joined_to.is_some_and(|before| before.is(&["-"])) => false,
            _ if token.is(IN_ANY_EXPRESSION) || token.is(also_allowed) || is_number(token) => true,
            TokenKind::Symbol => token.is(&["."]) && after.is_some_and(is_number),
            _ if after.is_some_and(|after| after.is(&["("])) => token.is(FUNCTIONS),
            _ if before.is_some_and(|before| before.is(&["collate"])) => {
                is_built_in(&token.name()?)
            }
            _ => {
                let name = token.name()?;
                let ordinal =
                    (table.columns.iter()).position(|each| is_among(&each.name, &[&name]))?;
                columns.insert(ordinal);
                sql += &format!(" {prefix}{}", quoted(&name));
                continue;
            }
        };
        sql += is_safe.then_some(token.text)?;
    }
    Some(sql)
}
