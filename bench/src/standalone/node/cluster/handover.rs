//! The row `cluster_handover`: how long writes wait while a node stops at SIGTERM, while it returns,
//! and while nothing moves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Result, ensure};
use seqfeed::PartitionId;

use super::ServedCluster;
use super::writers::{TimedWrite, Writers, failures};
use crate::peers::etcd::{Etcd, NO_ETCD};
use crate::standalone::node::{NodeRowResult, NodeRun};
use crate::standalone::{Measurement, median_of};

/// How many partitions are probed, of those that move and of those that stay. To probe all would
/// take more than the whole machine.
const MOVED_PROBES: usize = 16;
const UNMOVED_PROBES: usize = 4;
const PHASES: [&str; 3] = ["stop", "return", "steady"];
/// The first two have a delay for each probe, which is its longest. The others have one for each
/// write of the load, in which a paused partition also holds up the rest of its client's writes.
const GROUPS: [&str; 4] = ["moved", "unmoved", "load_moved", "load_unmoved"];

struct Round {
    moved: Vec<PartitionId>,
    phases: [Range<Instant>; PHASES.len()],
    probes: Vec<TimedWrite>,
    load: Vec<TimedWrite>,
}

/// Returns `count` of `partitions` from all over the list, since neighbours move together.
fn spread(partitions: &[PartitionId], count: usize) -> impl Iterator<Item = PartitionId> {
    (0..count).map(move |index| partitions[index * partitions.len() / count])
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Range<Instant>> {
    let start = Instant::now();
    work().map(|()| start..Instant::now())
}

impl Round {
    fn run(cluster: &mut ServedCluster, node: usize) -> Result<Self> {
        let (scale, moved) = (cluster.scale, cluster.active_on(node)?);
        ensure!(moved.len() >= MOVED_PROBES, "a node lacks its partitions");
        let unmoved = Vec::from_iter((0..scale.partitions).filter(|id| !moved.contains(id)));
        let probed = spread(&moved, MOVED_PROBES).chain(spread(&unmoved, UNMOVED_PROBES));
        let probes = Writers::probes(cluster.routing(), &Vec::from_iter(probed))?;
        let load = Writers::load(cluster.routing(), scale.writes_per_second)?;
        sleep(scale.warm_up);

        let stop = timed(|| cluster.nodes[node].stop())?;
        ensure!(
            cluster.active_on(node)?.is_empty(),
            "a node has stopped with active partitions"
        );
        let back = timed(|| {
            cluster.nodes[node].restart()?;
            cluster.wait_until_settled()
        })?;
        ensure!(
            cluster.active_on(node)? == moved,
            "a node has not got its partitions back"
        );
        // The longest delay grows with the time that is watched, so this lasts as long as the stop.
        sleep(scale.warm_up);
        let start = Instant::now();
        sleep(stop.end - stop.start);
        Ok(Self {
            moved,
            phases: [stop, back, start..Instant::now()],
            probes: probes.finish()?,
            load: load.finish()?,
        })
    }

    /// Returns the delays of each group, in milliseconds. A write counts where it was due.
    fn delays(&self, phase: usize) -> [Vec<f64>; GROUPS.len()] {
        let is_in_phase = |write: &&TimedWrite| self.phases[phase].contains(&write.due);
        let millis = |write: &TimedWrite| (write.ended - write.due).as_secs_f64() * 1e3;
        let stays = |partition| usize::from(self.moved.binary_search(&partition).is_err());
        let (mut groups, mut longest) = (GROUPS.map(|_| Vec::new()), BTreeMap::new());
        for write in self.probes.iter().filter(is_in_phase) {
            let longest = longest.entry(write.partition).or_insert(0.0);
            *longest = millis(write).max(*longest);
        }
        for (partition, delay) in longest {
            groups[stays(partition)].push(delay);
        }
        for write in self.load.iter().filter(is_in_phase) {
            groups[2 + stays(write.partition)].push(millis(write));
        }
        groups
    }
}

pub fn handover(run: &NodeRun) -> NodeRowResult {
    let Some(etcd) = Etcd::start()? else {
        return Ok(Err(NO_ETCD));
    };
    let urls = etcd.addresses.iter().map(|it| format!("http://{it}"));
    let mut cluster = ServedCluster::start(run, urls)?;
    let rounds = (0..cluster.scale.rounds).map(|node| Round::run(&mut cluster, node));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;

    let failed = (rounds.iter()).map(|round| failures(&round.probes) + failures(&round.load));
    let mut figures = Measurement::all([("failed_writes", failed.sum::<usize>() as f64)]);
    for (index, phase) in PHASES.into_iter().enumerate() {
        let spans = rounds.iter().map(|round| &round.phases[index]);
        let seconds = median_of(spans.map(|it| (it.end - it.start).as_secs_f64()));
        figures.push(Measurement::new(format!("{phase}_seconds"), seconds));
        let delays = Vec::from_iter(rounds.iter().map(|round| round.delays(index)));
        for (index, group) in GROUPS.into_iter().enumerate() {
            let mut all = Vec::from_iter(delays.iter().flat_map(|it| &it[index]).copied());
            ensure!(!all.is_empty(), "{phase} has no write of the group {group}");
            all.sort_by(f64::total_cmp);
            for (name, percent) in [("p50", 50), ("p99", 99), ("max", 100)] {
                let value = all[(all.len() * percent).div_ceil(100) - 1];
                let name = format!("{phase}_{group}_{name}_ms");
                figures.push(Measurement::new(name, value));
            }
        }
    }
    Ok(Ok(figures))
}
