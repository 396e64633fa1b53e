//! Encodes a partition's state, both for a store and for a report, the frame in which a node
//! describes its copy. docs/formats.md has the layouts.

use seqfeed::Branch;

use crate::Choices;
use crate::envelope::Envelope;

pub const ACTIVE: u8 = 2;
pub const REPLICA: u8 = 3;
pub const PENDING: u8 = 4;
pub const DEAD: u8 = 5;

/// The fields that the caller sets to plausible values. The others are chosen at random.
pub struct StateFields<'a> {
    pub role: u8,
    /// The seqno that a replica must regain before it lacks nothing that it knows of.
    pub whole_at: u64,
    pub moving_to: &'static str,
    pub term: u64,
    pub history_term: u64,
    pub log: &'a [Branch],
}

impl StateFields<'_> {
    pub fn write(&self, choices: &mut Choices<'_>, out: &mut Envelope) {
        out.bytes.push(self.role);
        out.number(choices, self.whole_at);
        out.field(choices.mostly(self.moving_to.as_bytes()));
        let chains = choices.below(3);
        out.bytes.push(chains as u8);
        for _ in 0..chains {
            let names = choices.pick::<&[&str]>(&[&["a"], &["a", "b"], &["b", "", "c", "d"]]);
            write_names(choices, out, names, 1);
        }
        if out.format() > 1 {
            self.write_format_2(choices, out);
        }
        for branch in self.log {
            out.bytes.extend(branch.uuid.to_be_bytes());
            out.bytes.extend(branch.start.0.to_be_bytes());
        }
    }

    fn write_format_2(&self, choices: &mut Choices<'_>, out: &mut Envelope) {
        let origin = choices.below(3);
        out.bytes.push(origin as u8);
        out.number(choices, self.term);
        out.number(choices, self.history_term);
        let known = self.log.last().map_or(0, |branch| branch.uuid);
        let consent = choices.pick(&[[0, 0], [0, 0], [known, 1]]);
        let (promoted_from, witnesses) =
            choices.pick::<(u64, &[&str])>(&[(0, &[]), (known, &["b", "c"])]);
        for number in consent.into_iter().chain([promoted_from]) {
            out.bytes.extend(number.to_be_bytes());
        }
        write_names(choices, out, witnesses, 1);
        out.field(choices.pick(&["", "a:1"]).as_bytes());
        let peers = choices.pick::<&[&str]>(&[&[], &["c", "c:1"], &["b", "b:1", "c", "c:2"]]);
        write_names(choices, out, peers, 2);
        // These are the names' two versions, the seqno given before the topology, and the last reset.
        let names = [
            self.history_term,
            1,
            self.term,
            0,
            self.whole_at,
            promoted_from,
        ];
        out.bytes
            .extend(names.into_iter().flat_map(u64::to_be_bytes));
    }

    /// Returns the report of an open copy in this state, whose last consistent seqno is `high`.
    pub fn report(&self, choices: &mut Choices<'_>, high: u64) -> Vec<u8> {
        let mut report = Envelope::new(b'R', 2);
        report.bytes.push(choices.mostly(1));
        let (instance, committed) = (1, choices.pick(&[0, 0, 0, high]));
        for usual in [instance, 0, high, high, committed, 0, 0] {
            report.number(choices, usual);
        }
        self.write(choices, &mut report);
        report.finish(choices)
    }
}

/// Writes a list whose items have `per_item` names each. At times a name is empty or very long.
fn write_names(choices: &mut Choices<'_>, out: &mut Envelope, names: &[&str], per_item: usize) {
    out.bytes.push((names.len() / per_item) as u8);
    let odd = choices.one_in(32).then(|| choices.below(names.len()));
    for (index, name) in names.iter().enumerate() {
        match odd == Some(index) {
            true => out.field(&vec![b'x'; choices.pick(&[0, 250, 251, 262, 263])]),
            false => out.field(name.as_bytes()),
        }
    }
}
