//! The nodes that hold a partition, and the rule for a majority of them.
//!
//! The host sets a topology, and it is saved with the partition's state. Every topology has one or
//! two chains, and each chain starts with a named node.

use std::collections::BTreeSet;

use crate::encoding::{DecodeError, Fields, put_bytes};

pub(crate) const MAX_NODE_NAME_BYTES: usize = 250;
const MAX_CHAIN_NODES: usize = 4;

/// The active node's name, and then the replicas'. `None` is a vacancy.
type NodeChain = Vec<Option<String>>;

/// The nodes whose acknowledgements count: a chain of one to four, with the active one first.
///
/// A write needs a majority of the chain, counting vacancies, and its active node must be among
/// them. While nodes are being replaced there can be a second chain, and a write needs both.
/// A replica is known by the name of its `dcp::Consumer`.
///
/// # Examples
///
/// ```
/// use seqfeed::{Topology, TopologyError};
///
/// // A write needs a, and one of b and c.
/// let three = Topology::new(["a", "b", "c"])?;
///
/// // While d replaces c, a write needs a majority of each chain.
/// let replacing = three.with_second_chain(["a", "b", "d"])?;
/// assert_eq!(replacing.chains().count(), 2);
///
/// // A replica's place may be vacant, but not the active node's.
/// assert!(Topology::new([Some("a"), Some("b"), None]).is_ok());
/// assert_eq!(Topology::new([None, Some("b")]), Err(TopologyError::NoActive));
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(try_from = "Vec<Vec<Option<String>>>"))]
pub struct Topology(Vec<NodeChain>);

impl TryFrom<Vec<Vec<Option<String>>>> for Topology {
    type Error = TopologyError;

    /// Takes one or two chains, as [`chains`](Self::chains) returns them.
    fn try_from(chains: Vec<NodeChain>) -> Result<Self, TopologyError> {
        if !(1..=2).contains(&chains.len()) {
            return Err(TopologyError::Chains(chains.len()));
        }
        let checked =
            (chains.iter()).map(|names| checked_chain(names.iter().map(Option::as_deref)));
        checked.collect::<Result<_, _>>().map(Self)
    }
}

/// A chain was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// The chain has this many places.
    #[error("a chain has 1 to {MAX_CHAIN_NODES} places, not {0}")]
    Length(usize),
    /// There are this many chains.
    #[error("a topology has one or two chains, not {0}")]
    Chains(usize),
    /// The chain's first place is vacant.
    #[error("a chain must start with its active node")]
    NoActive,
    /// This name is empty, too long, or in the chain twice.
    #[error(
        "the node name {0:?} must have 1 to {MAX_NODE_NAME_BYTES} bytes, and be in a chain once"
    )]
    Name(String),
}

fn checked_chain<'a>(
    names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
) -> Result<NodeChain, TopologyError> {
    let chain = NodeChain::from_iter(names.into_iter().map(|name| name.into().map(String::from)));
    if !(1..=MAX_CHAIN_NODES).contains(&chain.len()) {
        return Err(TopologyError::Length(chain.len()));
    }
    if chain[0].is_none() {
        return Err(TopologyError::NoActive);
    }
    let is_bad = |name: &&String| {
        let uses = chain.iter().flatten().filter(|other| other == name).count();
        uses > 1 || !(1..=MAX_NODE_NAME_BYTES).contains(&name.len())
    };
    match chain.iter().flatten().find(is_bad) {
        Some(name) => Err(TopologyError::Name(name.clone())),
        None => Ok(chain),
    }
}

impl Topology {
    /// Makes a topology of one chain, which starts with this node. A name of `None` is a vacancy.
    ///
    /// # Errors
    ///
    /// If the chain is empty, too long or starts with a vacancy, or if a name is invalid or
    /// repeated.
    pub fn new<'a>(
        names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Self, TopologyError> {
        Ok(Self(vec![checked_chain(names)?]))
    }

    /// Returns this topology's first chain, with `names` as the second.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn with_second_chain<'a>(
        mut self,
        names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Self, TopologyError> {
        self.0.truncate(1);
        self.0.push(checked_chain(names)?);
        Ok(self)
    }

    /// The one or two chains.
    pub fn chains(&self) -> impl Iterator<Item = &[Option<String>]> {
        self.0.iter().map(Vec::as_slice)
    }

    /// Returns the topology after a move to `node`: the chain that `node` heads, or else the first
    /// chain with `node` at its head. The old active node takes the place that `node` had, if any.
    pub(crate) fn moved_to(&self, node: &str) -> Self {
        let is_node = |place: &Option<String>| place.as_deref() == Some(node);
        let headed_by_node = self.0.iter().find(|chain| is_node(&chain[0]));
        let mut chain = headed_by_node.unwrap_or(&self.0[0]).clone();
        match chain.iter().position(is_node) {
            Some(place) => chain.swap(0, place),
            None => chain[0] = Some(node.to_owned()),
        }
        Self(vec![chain])
    }

    /// Returns the name of the active node, which heads the first chain.
    pub(crate) fn local(&self) -> Option<&str> {
        self.0[0][0].as_deref()
    }

    pub(crate) fn has_replicas(&self) -> bool {
        self.nodes().any(|node| Some(node) != self.local())
    }

    /// Returns each node but the active one, once.
    pub(crate) fn replicas(&self) -> BTreeSet<&str> {
        let replicas = self.nodes().filter(|&node| Some(node) != self.local());
        replicas.collect()
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flatten().flatten().map(String::as_str)
    }

    pub(super) fn allows_a_majority(&self) -> bool {
        self.is_satisfied(true, |_| true)
    }

    /// Whether each chain's head and a majority have a write. `locally` stands for the active node.
    pub(crate) fn is_satisfied(&self, locally: bool, has_acked: impl Fn(&str) -> bool) -> bool {
        let has_write = |place: &Option<String>| match place.as_deref() {
            None => false,
            node if node == self.local() => locally,
            Some(node) => has_acked(node),
        };
        self.0.iter().all(|chain| {
            has_write(&chain[0])
                && chain.iter().filter(|place| has_write(place)).count() > chain.len() / 2
        })
    }

    pub(crate) fn encode(topology: Option<&Self>, bytes: &mut Vec<u8>) {
        let chains = topology.map_or(&[][..], |topology| &topology.0);
        bytes.push(chains.len() as u8);
        for chain in chains {
            bytes.push(chain.len() as u8);
            for place in chain {
                put_bytes(bytes, place.as_deref().unwrap_or_default().as_bytes());
            }
        }
    }

    pub(crate) fn decode(fields: &mut Fields<'_>) -> Result<Option<Self>, DecodeError> {
        const IMPOSSIBLE: DecodeError = DecodeError::Damaged("the topology is impossible");
        let mut chains = Vec::new();
        for _ in 0..fields.u8()? {
            let names = (0..fields.u8()?)
                .map(|_| fields.name())
                .collect::<Result<Vec<_>, _>>()?;
            chains.push(checked_chain(names).map_err(|_| IMPOSSIBLE)?);
        }
        match chains.len() {
            0 => Ok(None),
            1 | 2 => Ok(Some(Self(chains))),
            _ => Err(IMPOSSIBLE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(names: &str) -> Topology {
        let places = |chain: &'_ str| {
            Vec::from_iter(chain.split(' ').map(|n| (n != "-").then(|| n.to_owned())))
        };
        Topology(names.split(" / ").map(places).collect())
    }

    #[test]
    fn a_write_needs_a_majority_of_each_chain_and_its_active() {
        let cases = [
            ("a", "a", true),
            ("a b", "a", false),
            ("a b", "ab", true),
            ("a b c", "ac", true),
            ("a b c", "bc", false),
            ("a b c d", "ab", false),
            ("a b c d", "abd", true),
            ("a b c d", "bcd", false),
            ("a - c", "a", false),
            ("a - c", "ac", true),
            ("a b c / d a e", "abe", false),
            ("a b c / d a e", "abd", true),
            ("a b c / d a e", "ade", false),
        ];
        for (chains, acked, expected) in cases {
            let satisfied =
                of(chains).is_satisfied(acked.contains('a'), |node| acked.contains(node));
            assert_eq!(satisfied, expected, "{chains} with {acked}");
        }
    }

    #[test]
    fn too_many_vacancies_rule_out_a_majority() {
        for (chains, expected) in [
            ("a -", false),
            ("a - -", false),
            ("a b -", true),
            ("a b c d", true),
            ("a b c -", true),
            ("a b - -", false),
            ("a / b -", false),
        ] {
            assert_eq!(of(chains).allows_a_majority(), expected, "{chains}");
        }
    }

    #[test]
    fn a_move_puts_the_destination_first() {
        for (before, after) in [("a b c", "c b a"), ("a b", "c b"), ("a b / c d", "c d")] {
            assert_eq!(of(before).moved_to("c"), of(after));
        }
    }

    #[test]
    fn a_bad_chain_is_refused() {
        use TopologyError::{Length, Name, NoActive};
        assert_eq!(Topology::new([""; 0]), Err(Length(0)));
        assert_eq!(Topology::new(["a", "b", "c", "d", "e"]), Err(Length(5)));
        assert_eq!(Topology::new([None, Some("b")]), Err(NoActive));
        assert_eq!(Topology::new(["a", "a"]), Err(Name("a".into())));
        assert_eq!(Topology::new(["a", ""]), Err(Name(String::new())));
    }
}
