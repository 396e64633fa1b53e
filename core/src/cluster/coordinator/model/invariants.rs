//! What must hold in every state. These checks read the data itself, and no report's account of it.

use super::copy::Write;
use super::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Violation {
    /// Two copies have been active in one term, or one copy twice.
    TwoActives,
    /// A copy has been active without having synced a write of its term or an earlier one, which
    /// was acknowledged.
    LostWrite,
    /// The chain in the map has too few synced copies of an acknowledged write.
    TooFewCopies,
}

impl Violation {
    pub(super) const ALL: [Self; 3] = [Self::TwoActives, Self::LostWrite, Self::TooFewCopies];

    pub(super) fn is_in(self, state: &State) -> bool {
        if self == Self::TwoActives {
            return state.has_rival;
        }
        state.terms.iter().enumerate().any(|(index, term)| {
            let Some(term) = term else { return false };
            let acknowledged = &term.source.writes[..term.source.committed()];
            match self {
                Self::LostWrite => (state.terms[index..].iter().flatten())
                    .any(|it| !it.source.writes[..it.source.synced].starts_with(acknowledged)),
                _ => !chain_has(state, acknowledged),
            }
        })
    }
}

/// A rollback may empty a replica: its store may rewind further than it is asked to, or the source
/// may not know its branch. The replica still counts for what it must then fetch again, and
/// `LostWrite` shows that no election overlooks that.
fn chain_has(state: &State, writes: &[Write]) -> bool {
    let chain = &state.map.assignment().chain;
    let copies = chain.iter().map(|&node| state.copy(node));
    let holders = copies
        .filter(|it| it.writes[..it.synced].starts_with(writes) || it.emptied.starts_with(writes))
        .count();
    holders == chain.len() || holders > chain.len().max(state.map.layout.copies.into()) / 2
}
