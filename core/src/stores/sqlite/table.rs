//! One of the application's tables: its columns and its key, and how its rows are read as JSON.
//!
//! A row is found by its *locator*, which the triggers log. That is its primary key, followed by its
//! rowid if the key may hold a NULL. SQLite lets many rows have such a key, so those go by rowid.

use std::ops::{ControlFlow, RangeInclusive};

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row, params_from_iter};
use serde_json::Value as Json;

use super::error::Error;
use super::json::{Value, write_key_part, write_value};
use super::sql::{is_among, is_built_in, joined, number, query, quoted};

pub(super) const ROWID_NAMES: [&str; 3] = ["rowid", "_rowid_", "oid"];

pub(super) struct Column {
    pub(super) name: String,
    pub(super) is_generated: bool,
    /// Whether `REPLACE` puts its default in place of a NULL.
    pub(super) replaces_null: bool,
    is_not_null: bool,
    is_in_key: bool,
    /// Its name in JSON, and a colon.
    label: Vec<u8>,
}

/// One term of an index.
#[derive(Clone)]
pub(super) struct Term {
    /// The column's ordinal, from zero. The rowid comes after the last column. `None` for an
    /// expression.
    pub(super) column: Option<usize>,
    pub(super) collation: String,
    is_descending: bool,
}

pub(super) struct UniqueIndex {
    pub(super) name: String,
    pub(super) terms: Vec<Term>,
    is_primary: bool,
}

/// A row's key and value.
#[derive(Default)]
pub(super) struct JsonRow {
    pub(super) key: Vec<u8>,
    pub(super) value: Vec<u8>,
}

pub(super) struct Table {
    pub(super) name: String,
    pub(super) columns: Vec<Column>,
    pub(super) unique_indexes: Vec<UniqueIndex>,
    /// The ordinal of the rowid, or of the column that stands for it.
    pub(super) rowid: Option<usize>,
    /// The ordinals of the key's columns.
    pub(super) key: Vec<usize>,
    pub(super) locator: Vec<usize>,
    /// What is selected, in SQL: the columns, and then the rowid if none of them is that.
    pub(super) selected: Vec<String>,
    /// The order in which the rows are stored.
    order: Vec<Term>,
    select: String,
    select_by_key: String,
    select_by_rowid: String,
    select_rowids: String,
}

impl Table {
    pub(super) fn read(
        connection: &Connection,
        name: &str,
        has_rowid: bool,
    ) -> Result<Self, Error> {
        let columns = read_columns(connection, name)?;
        let unique_indexes = read_unique_indexes(connection, name)?;
        let mut selected = Vec::from_iter(columns.iter().map(|column| quoted(&column.name)));
        let primary = unique_indexes.iter().find(|index| index.is_primary);
        // Only an INTEGER PRIMARY KEY has no index.
        let mut rowid = (columns.iter().position(|column| column.is_in_key))
            .filter(|_| has_rowid && primary.is_none());
        if has_rowid && rowid.is_none() {
            let is_free = |name: &&str| !columns.iter().any(|each| is_among(&each.name, &[name]));
            let free = ROWID_NAMES.into_iter().find(is_free);
            let free =
                free.ok_or_else(|| Error::unsupported(name, "its columns hide its rowid"))?;
            rowid = Some(selected.len());
            selected.push(free.to_owned());
        }
        let by_rowid = Vec::from_iter(rowid.map(|ordinal| Term {
            column: Some(ordinal),
            collation: "BINARY".to_owned(),
            is_descending: false,
        }));
        let key_terms = primary.map_or(&by_rowid, |index| &index.terms);
        if let Some(term) = key_terms.iter().find(|term| !is_built_in(&term.collation)) {
            let reason = format!("its key has the collation {:?}", term.collation);
            return Err(Error::unsupported(name, reason));
        }
        let key = Vec::from_iter(key_terms.iter().filter_map(|term| term.column));
        if key.is_empty() || columns.is_empty() {
            return Err(Error::unsupported(name, "its name is not UTF-8"));
        }
        let may_be_null = primary.is_some() && key.iter().any(|&at| !columns[at].is_not_null);
        let select = format!("SELECT {} FROM {}", selected.join(", "), quoted(name));
        let select_by = |terms: &[Term]| {
            let equal = terms.iter().map(|term| term.sql(&selected) + " = ?");
            format!("{select} WHERE {}", joined(equal, " AND "))
        };
        let table = Self {
            name: name.to_owned(),
            locator: (key.iter().copied().chain(rowid.filter(|_| may_be_null))).collect(),
            order: if has_rowid { &by_rowid } else { key_terms }.clone(),
            select_by_key: select_by(key_terms),
            select_by_rowid: select_by(&by_rowid),
            select_rowids: rowid.map_or(String::new(), |ordinal| {
                format!(
                    "{select} WHERE {0} BETWEEN ? AND ? ORDER BY {0}",
                    selected[ordinal]
                )
            }),
            select,
            selected,
            key,
            rowid,
            columns,
            unique_indexes,
        };
        // A generated column may call a function that only the application has.
        match connection.prepare_cached(&table.select_by_key) {
            Ok(_) => Ok(table),
            Err(cause) => Err(Error::unsupported(name, format!("SQLite says: {cause}"))),
        }
    }

    fn has_null(&self, locator: &[ValueRef<'_>]) -> bool {
        self.locator.len() > self.key.len() && locator[..self.key.len()].contains(&ValueRef::Null)
    }

    pub(super) fn write_key(&self, locator: &[ValueRef<'_>], out: &mut Vec<u8>) {
        out.clear();
        match &locator[..self.key.len()] {
            _ if self.has_null(locator) => {
                out.extend_from_slice(b"{\"rowid\":");
                write_value(locator[self.key.len()], out);
                out.push(b'}');
            }
            [only] => write_key_part(*only, out),
            parts => {
                for (index, part) in parts.iter().enumerate() {
                    out.push(if index == 0 { b'[' } else { b',' });
                    write_key_part(*part, out);
                }
                out.push(b']');
            }
        }
    }

    /// The locator of `key`. `None` if no row can have it, as after the table's key has changed.
    pub(super) fn locate(&self, key: &[u8]) -> Option<Vec<Value>> {
        let json: Json = serde_json::from_slice(key).ok()?;
        let mut locator = vec![Value::Null; self.locator.len()];
        match (&json, json.get("rowid")) {
            (_, Some(rowid)) => *locator.get_mut(self.key.len())? = Value::from_json(rowid)?,
            (Json::Array(parts), _) if parts.len() == self.key.len() => {
                for (value, part) in locator.iter_mut().zip(parts) {
                    *value = Value::from_json(part)?;
                }
            }
            (only, _) if self.key.len() == 1 => locator[0] = Value::from_json(only)?,
            _ => return None,
        }
        Some(locator)
    }

    fn encode(&self, row: &Row<'_>, out: &mut JsonRow) -> rusqlite::Result<()> {
        let locator = self.locator.iter().map(|&ordinal| row.get_ref(ordinal));
        self.write_key(&locator.collect::<Result<Vec<_>, _>>()?, &mut out.key);
        out.value.clear();
        for (ordinal, column) in self.columns.iter().enumerate() {
            out.value.push(if ordinal == 0 { b'{' } else { b',' });
            out.value.extend_from_slice(&column.label);
            write_value(row.get_ref(ordinal)?, &mut out.value);
        }
        out.value.push(b'}');
        Ok(())
    }

    /// Returns whether there is such a row. Its key may differ, as under `COLLATE NOCASE`.
    pub(super) fn get(
        &self,
        connection: &Connection,
        locator: &[ValueRef<'_>],
        out: &mut JsonRow,
    ) -> rusqlite::Result<bool> {
        let (sql, values) = match locator.split_at(self.key.len()) {
            (_, rowid) if self.has_null(locator) => (&self.select_by_rowid, rowid),
            (key, _) => (&self.select_by_key, key),
        };
        let mut statement = connection.prepare_cached(sql)?;
        let mut rows = statement.query(params_from_iter(values))?;
        let encoded = rows.next()?.map(|row| self.encode(row, out));
        Ok(encoded.transpose()?.is_some())
    }

    pub(super) fn is_keyed_by_rowid(&self) -> bool {
        self.rowid.is_some_and(|ordinal| self.key == [ordinal])
    }

    /// Visits the rows that have these rowids, in order. The table must be keyed by them.
    pub(super) fn scan_rowids(
        &self,
        connection: &Connection,
        rowids: RangeInclusive<i64>,
        json: &mut JsonRow,
        mut visit: impl FnMut(i64, &JsonRow) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut statement = connection.prepare_cached(&self.select_rowids)?;
        let mut rows = statement.query(rowids.into_inner())?;
        while let Some(row) = rows.next()? {
            self.encode(row, json)?;
            visit(row.get(self.key[0])?, json)?;
        }
        Ok(())
    }

    /// Visits the rows that are stored after `after`, or all if that is empty. If `visit` stops it,
    /// it returns where to go on, which holds in a later snapshot too.
    pub(super) fn scan(
        &self,
        connection: &Connection,
        after: &[Value],
        mut visit: impl FnMut(&JsonRow) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Option<Vec<Value>>, Error> {
        let mut json = JsonRow::default();
        // One comparison of all the terms could not use an index whose terms run both ways.
        for bound in (after.len().min(1)..=after.len()).rev() {
            let mut statement = connection.prepare_cached(&self.scan_sql(bound))?;
            let values = after[..bound].iter().map(Value::as_sql);
            let mut rows = statement.query(params_from_iter(values))?;
            while let Some(row) = rows.next()? {
                self.encode(row, &mut json)?;
                if visit(&json)?.is_break() {
                    let ordinals = self.order.iter().filter_map(|term| term.column);
                    let values = ordinals.map(|ordinal| row.get_ref(ordinal).map(Value::new));
                    return Ok(Some(values.collect::<Result<_, _>>()?));
                }
            }
        }
        Ok(None)
    }

    /// The query for the rows that come after a given one, and first differ from it in term number
    /// `bound`, counted from one. With a `bound` of zero, it selects every row.
    fn scan_sql(&self, bound: usize) -> String {
        let mut sql = self.select.clone();
        for (index, term) in self.order[..bound].iter().enumerate() {
            let operator = match (index + 1 == bound, term.is_descending) {
                (false, _) => '=',
                (true, false) => '>',
                (true, true) => '<',
            };
            let word = if index == 0 { "WHERE" } else { "AND" };
            sql += &format!(" {word} {} {operator} ?", term.sql(&self.selected));
        }
        let order = self.order[bound.saturating_sub(1)..]
            .iter()
            .map(|term| term.sql(&self.selected) + if term.is_descending { " DESC" } else { "" });
        format!("{sql} ORDER BY {}", joined(order, ", "))
    }

    pub(super) fn count(&self, connection: &Connection) -> rusqlite::Result<u64> {
        let sql = format!("SELECT count(*) FROM {} NOT INDEXED", quoted(&self.name));
        Ok(number(connection, &sql)? as u64)
    }
}

impl Term {
    /// The term must be a column.
    fn sql(&self, selected: &[String]) -> String {
        let column = self.column.map_or("NULL", |ordinal| &selected[ordinal]);
        format!("{column} COLLATE {}", self.collation)
    }
}

fn read_columns(connection: &Connection, table: &str) -> Result<Vec<Column>, Error> {
    let sql = format!("PRAGMA table_xinfo({})", quoted(table));
    Ok(query(connection, &sql, |row| {
        let (name, is_not_null): (String, bool) = (row.get("name")?, row.get("notnull")?);
        let mut label = Vec::new();
        write_value(ValueRef::Text(name.as_bytes()), &mut label);
        label.push(b':');
        Ok(Column {
            name,
            is_generated: row.get("hidden")?,
            replaces_null: is_not_null && row.get_ref("dflt_value")? != ValueRef::Null,
            is_not_null,
            is_in_key: row.get("pk")?,
            label,
        })
    })?)
}

fn read_unique_indexes(connection: &Connection, table: &str) -> Result<Vec<UniqueIndex>, Error> {
    let sql = format!("PRAGMA index_list({})", quoted(table));
    let indexes = query(connection, &sql, |row| {
        if !row.get::<_, bool>("unique")? {
            return Ok(None);
        }
        let name: String = row.get("name")?;
        let sql = format!("PRAGMA index_xinfo({})", quoted(&name));
        let terms = query(connection, &sql, |row| {
            let term = Term {
                column: usize::try_from(row.get::<_, i64>("cid")?).ok(),
                collation: row.get("coll")?,
                is_descending: row.get("desc")?,
            };
            Ok(row.get::<_, bool>("key")?.then_some(term))
        })?;
        Ok(Some(UniqueIndex {
            name,
            terms: terms.into_iter().flatten().collect(),
            is_primary: row.get::<_, String>("origin")? == "pk",
        }))
    })?;
    let mut indexes = Vec::from_iter(indexes.into_iter().flatten());
    // SQLite lists them in an order that depends on how it came to know them.
    indexes.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(indexes)
}
