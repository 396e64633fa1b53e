//! Decides whether a history is one that a correct cluster could have had.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Outcome, Record, Request};
use crate::operator::Documents;

/// How much a history has that could have shown a fault.
#[derive(Debug)]
pub struct Summary {
    pub reads: usize,
    /// The writes that were acknowledged.
    pub writes: usize,
    pub writes_of_unknown_term: usize,
    /// The terms of all partitions in which a write was acknowledged.
    pub terms: usize,
}

impl Request {
    /// Returns the value that this request has shown to be durable.
    fn durable_value(&self) -> Option<u64> {
        match self.outcome {
            Outcome::Read(value) | Outcome::Written { value, .. } => Some(value),
            _ => None,
        }
    }

    fn branch_and_seqno(&self) -> Option<(u64, u64)> {
        match self.outcome {
            Outcome::Written { uuid, seqno, .. } => Some((uuid, seqno)),
            _ => None,
        }
    }

    fn term(&self) -> Option<u64> {
        match self.outcome {
            Outcome::Written { term, .. } => term,
            _ => None,
        }
    }
}

/// Fails if two of `requests` are in one `group`, and differ in `detail`. Returns how many groups
/// there are.
fn agree<'a, G: Ord, D: PartialEq>(
    requests: &[&'a Request],
    group: impl Fn(&'a Request) -> Option<G>,
    detail: impl Fn(&'a Request) -> D,
    fault: &str,
) -> Result<usize, String> {
    let mut firsts = BTreeMap::new();
    for &request in requests {
        let Some(group) = group(request) else {
            continue;
        };
        let first = *firsts.entry(group).or_insert(request);
        if detail(first) != detail(request) {
            return Err(format!("{fault}: {first:?} and {request:?}"));
        }
    }
    Ok(firsts.len())
}

/// Fails if a request has a lower `level` than one of its `group` that ended before it began.
fn never_falls<'a, G: Ord>(
    requests: &[&'a Request],
    group: impl Fn(&'a Request) -> G,
    level: impl Fn(&Request) -> Option<u64>,
    fault: &str,
) -> Result<(), String> {
    let mut events = Vec::new();
    for &request in requests.iter().filter(|it| level(it).is_some()) {
        events.push((request.began_micros, false, request));
        events.push((request.ended_micros, true, request));
    }
    events.sort_by_key(|&(micros, is_end, _)| (micros, is_end));
    let mut highest = BTreeMap::<_, &Request>::new();
    for (_, is_end, request) in events {
        match highest.get(&group(request)) {
            Some(earlier) if level(earlier) > level(request) && !is_end => {
                return Err(format!("{fault}: {earlier:?} and then {request:?}"));
            }
            Some(earlier) if level(earlier) >= level(request) => {}
            _ if is_end => drop(highest.insert(group(request), request)),
            _ => {}
        }
    }
    Ok(())
}

/// Fails unless the store has all that was durable, and every value seen is one that may be written.
fn check_values(requests: &[&Request], store: &Documents) -> Result<(), String> {
    let stored = |key: &str| store.get(key).map_or(0, |value| value.parse().unwrap());
    let mut seen = Vec::from_iter(store.keys().map(|key| (&**key, stored(key))));
    let mut possible = BTreeSet::new();
    for request in requests {
        if request.durable_value() > Some(stored(&request.key)) {
            return Err(format!("a durable write is lost: {request:?}"));
        }
        match request.outcome {
            Outcome::Written { value, .. } | Outcome::Unknown { value, .. } => {
                possible.insert((&*request.key, value));
            }
            Outcome::Read(value @ 1..) => seen.push((&request.key, value)),
            _ => {}
        }
    }
    match seen.iter().find(|&found| !possible.contains(found)) {
        Some(found) => Err(format!("a value was refused or never sent: {found:?}")),
        None => Ok(()),
    }
}

pub fn check(history: &[Record]) -> Result<Summary, String> {
    let (mut all, mut store) = (Vec::new(), None);
    for record in history {
        match record {
            Record::Request(request) => all.push(request),
            Record::Store(documents) => store = Some(documents),
            Record::Note(_) => {}
        }
    }
    check_values(&all, store.ok_or("the history has no store")?)?;
    never_falls(&all, |it| &it.key, Request::durable_value, "a stale value")?;

    let mut writes = all.clone();
    writes.retain(|it| it.branch_and_seqno().is_some());
    // Each write has a condition, so a second one of the same value has replaced the first unseen.
    agree(
        &writes,
        |it| Some((&it.key, it.durable_value())),
        |it| it.branch_and_seqno(),
        "one value is acknowledged twice",
    )?;
    let terms = agree(
        &writes,
        |it| Some((it.partition, it.term()?)),
        |it| it.node,
        "two nodes acknowledge in one term",
    )?;
    let seqno = |it: &Request| Some(it.branch_and_seqno()?.1);
    let partition = |it: &Request| it.partition;
    never_falls(&writes, partition, Request::term, "an old term goes on")?;
    never_falls(&writes, partition, seqno, "seqnos go back")?;
    agree(
        &writes,
        |it| Some((it.partition, it.branch_and_seqno())),
        |it| (&it.key, it.durable_value()),
        "one seqno of a branch has two writes",
    )?;

    let is_read = |it: &&&Request| matches!(it.outcome, Outcome::Read(_));
    Ok(Summary {
        reads: all.iter().filter(is_read).count(),
        writes: writes.len(),
        writes_of_unknown_term: writes.iter().filter(|it| it.term().is_none()).count(),
        terms,
    })
}

#[test]
fn the_checker_finds_each_kind_of_fault() {
    let written = |value, uuid, seqno, term| Outcome::Written {
        value,
        uuid,
        seqno,
        term: Some(term),
    };
    let why = String::new;
    // Each request takes 5 µs. In the sound history, the read overlaps the second write.
    let sound = [
        (0, "count", 0, written(1, 7, 1, 1)),
        (1, "count", 10, written(2, 8, 4, 2)),
        (0, "count", 12, Outcome::Read(1)),
        (
            0,
            "refused",
            20,
            Outcome::Refused {
                value: 1,
                why: why(),
            },
        ),
        (
            0,
            "unknown",
            20,
            Outcome::Unknown {
                value: 1,
                why: why(),
            },
        ),
    ];
    let verdict = |added: Option<(usize, &str, u64, Outcome)>, store: &[(&str, &str)]| {
        let record = |(node, key, began_micros, outcome): (usize, &str, u64, Outcome)| {
            Record::Request(Request {
                node,
                partition: 0,
                key: key.to_owned(),
                began_micros,
                ended_micros: began_micros + 5,
                outcome,
            })
        };
        let store = store.iter().map(|&(key, value)| (key.into(), value.into()));
        let requests = sound.iter().cloned().chain(added).map(record);
        let history = Vec::from_iter(requests.chain([Record::Store(store.collect())]));
        let summary = check(&history).map_err(|it| it.split(':').next().unwrap().to_owned());
        summary.map(|it| (it.reads, it.writes, it.terms))
    };
    let (count, new) = (("count", "2"), ("new", "1"));
    assert_eq!(verdict(None, &[count]), Ok((1, 2, 2)));
    assert_eq!(verdict(None, &[count, ("unknown", "1")]), Ok((1, 2, 2)));

    let (lost, unsent) = (
        "a durable write is lost",
        "a value was refused or never sent",
    );
    assert_eq!(verdict(None, &[]), Err(lost.into()));
    assert_eq!(verdict(None, &[("count", "1")]), Err(lost.into()));
    assert_eq!(
        verdict(None, &[count, ("refused", "1")]),
        Err(unsent.into())
    );
    for (added, fault) in [
        ((0, "unknown", 30, Outcome::Read(1)), lost),
        ((0, "count", 16, Outcome::Read(1)), "a stale value"),
        (
            (0, "count", 11, written(2, 7, 2, 1)),
            "one value is acknowledged twice",
        ),
    ] {
        assert_eq!(verdict(Some(added), &[count]), Err(fault.into()));
    }
    for (node, began_micros, outcome, fault) in [
        (
            0,
            30,
            written(1, 9, 5, 2),
            "two nodes acknowledge in one term",
        ),
        (0, 30, written(1, 7, 5, 1), "an old term goes on"),
        (2, 30, written(1, 9, 3, 3), "seqnos go back"),
        (
            1,
            11,
            written(1, 8, 4, 2),
            "one seqno of a branch has two writes",
        ),
    ] {
        let added = (node, "new", began_micros, outcome);
        assert_eq!(verdict(Some(added), &[count, new]), Err(fault.into()));
    }
}
