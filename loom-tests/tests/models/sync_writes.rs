//! A synchronous write on the active copy, against all that can end it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use loom::sync::atomic::AtomicBool;
use seqfeed_loom::DurabilityLevel::{Majority, MajorityAndPersistOnActive};
use seqfeed_loom::cluster::{Expected, Step};
use seqfeed_loom::dcp::wire::{Body, StreamFlags};
use seqfeed_loom::{
    Ambiguous, Background, DurabilityLevel, Edit, PrepareError, Requirement, Role, Seqno,
    SyncWrite, Topology, Unavailable,
};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{Downstream, Host, Message, Race, Row, SMALL_BYTES, model, work_until_idle};

const ALONE: &[&str] = &["active"];
const WITH_A_REPLICA: &[&str] = &["active", Downstream::NODE];

/// Far longer than any model runs, so only a stepper that is told the time sees it pass.
const TIMEOUT: Duration = Duration::from_secs(3600);

const PREPARED: Seqno = Seqno(1);
const RESOLVED: Seqno = Seqno(2);

fn set_topology(host: &Host, nodes: &[&str]) {
    let topology = Topology::new(nodes.iter().copied()).unwrap();
    host.engine.set_topology(0, topology).unwrap();
}

fn open(nodes: &[&str]) -> (Host, Background) {
    let (host, mut background) = Host::open(&[]);
    set_topology(&host, nodes);
    work_until_idle(&mut background);
    (host, background)
}

/// The one write of these models, as it is at `seqno`.
fn written_at(seqno: Seqno) -> Row {
    Row {
        seqno,
        ..Row::new(PREPARED.0, SMALL_BYTES)
    }
}

fn prepare(host: &Host, level: DurabilityLevel) -> Result<SyncWrite, PrepareError> {
    let Row { key, value, .. } = written_at(PREPARED);
    let requirement = Requirement::new(level, Some(TIMEOUT));
    host.engine.prepare(0, Edit::put(&key, &value), requirement)
}

/// A write that lacks only the replica's ack, and that the engine has finished looking at.
fn awaiting_ack() -> (Host, Background, Option<SyncWrite>) {
    let (host, mut background) = open(WITH_A_REPLICA);
    let write = prepare(&host, Majority).unwrap();
    work_until_idle(&mut background);
    (host, background, Some(write))
}

fn wait(write: &mut Option<SyncWrite>) -> Result<Seqno, Ambiguous> {
    write.take().expect("a role runs once").wait()
}

/// One of commit and abort is written, and the writer, the store and the replica agree on which.
#[test]
fn ack_vs_timeout() {
    model(Preemptions(3), |race| {
        let (host, mut background) = open(WITH_A_REPLICA);
        let mut write = Some(prepare(&host, Majority).unwrap());
        let replica = Rc::new(RefCell::new(Downstream::connect(
            &host,
            StreamFlags::empty(),
        )));
        // Loom's, so that it tries the ack just before the deadline.
        let acked = Rc::new(AtomicBool::new(false));
        let acked_in_time = Rc::new(Cell::new(false));
        let outcome = Rc::new(Cell::new(None));
        race.role({
            let (replica, acked) = (Rc::clone(&replica), Rc::clone(&acked));
            move || {
                replica.borrow_mut().send(Body::SeqnoAck(PREPARED));
                acked.store(true, Release);
            }
        });
        race.role({
            let acked_in_time = Rc::clone(&acked_in_time);
            move || {
                let (mut stepper, start) = (background.stepper(), Instant::now());
                assert!(stepper.step(start), "the timeout runs from this step");
                acked_in_time.set(acked.load(Acquire));
                while stepper.step(start + TIMEOUT) {}
            }
        });
        race.role({
            let outcome = Rc::clone(&outcome);
            move || outcome.set(Some(wait(&mut write)))
        });
        race.afterwards(move || {
            let prepared = PREPARED;
            let (rows, resolution) = match outcome.get().unwrap() {
                Ok(RESOLVED) => (vec![written_at(RESOLVED)], Message::Commit { prepared }),
                Err(Ambiguous::Timeout) if !acked_in_time.get() => {
                    (vec![], Message::Abort { prepared })
                }
                other => panic!("the writer was told {other:?}"),
            };
            assert_eq!(host.stored_rows(), rows);
            let mut replica = replica.borrow_mut();
            replica.read_until_idle();
            assert_eq!(
                replica.received,
                [Message::Prepare(written_at(PREPARED)), resolution]
            );
            // So an ack that came too late has nothing to commit.
            assert_eq!(host.partition.info().open_prepares, 0);
        });
    });
}

#[test]
fn ack_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, mut background, mut write) = awaiting_ack();
        let mut replica = Downstream::connect(&host, StreamFlags::empty());
        work_until_idle(&mut background);
        race.background(background);
        race.role(move || {
            replica.send(Body::SeqnoAck(PREPARED));
            assert_eq!(wait(&mut write), Ok(RESOLVED));
            host.engine.close();
        });
    });
}

fn prepare_and_persist(race: &mut Race, host: Host, background: Background) {
    race.background(background);
    race.role(move || {
        let write = prepare(&host, MajorityAndPersistOnActive).unwrap();
        assert_eq!(write.wait(), Ok(RESOLVED));
        assert!(host.synced_seqno() >= PREPARED);
        host.engine.close();
    });
}

/// The thread must hear of the prepare, sync it, and then look at it again.
#[test]
fn prepare_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background) = open(ALONE);
        prepare_and_persist(race, host, background);
    });
}

/// The thread looks at the partition for another reason, and may sync before the prepare is
/// published. It must then sync again.
#[test]
fn prepare_vs_sync() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        set_topology(&host, ALONE);
        prepare_and_persist(race, host, background);
    });
}

/// The replica leaves the topology, and the write needs nobody else.
#[test]
fn topology_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background, mut write) = awaiting_ack();
        race.background(background);
        race.role(move || {
            set_topology(&host, ALONE);
            assert_eq!(wait(&mut write), Ok(RESOLVED));
            host.engine.close();
        });
    });
}

/// A copy that becomes active commits the prepare that it has, though no writer waits for it.
#[test]
fn promotion_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, mut background) = open(ALONE);
        drop(prepare(&host, Majority).unwrap());
        host.engine.set_role(0, Role::Dead).unwrap();
        work_until_idle(&mut background);
        race.background(background);
        race.role(move || {
            host.engine.set_role(0, Role::Active).unwrap();
            host.store.wait_for_row(0, &written_at(RESOLVED));
            host.engine.close();
        });
    });
}

/// A replica acknowledges a prepare only once, so the promotion must not forget an ack that was
/// sent to the copy as the active one.
#[test]
fn ack_vs_promotion() {
    model(Preemptions(3), |race| {
        let (host, mut background, _) = awaiting_ack();
        host.engine.set_role(0, Role::Dead).unwrap();
        let acked = Rc::new(Cell::new(false));
        let (promoter, source, has_acked) = (host.clone(), host.clone(), Rc::clone(&acked));
        race.role(move || promoter.engine.set_role(0, Role::Active).unwrap());
        race.role(move || {
            if source.partition.info().role == Some(Role::Active) {
                Downstream::connect(&source, StreamFlags::empty()).send(Body::SeqnoAck(PREPARED));
                has_acked.set(true);
            }
        });
        race.afterwards(move || {
            work_until_idle(&mut background);
            let committed = acked.get().then(|| written_at(RESOLVED));
            assert_eq!(host.stored_rows(), Vec::from_iter(committed));
        });
    });
}

/// Recovery reads the prepare back from the store, and must then have it committed.
#[test]
fn recovery_commits_prepare() {
    model(Preemptions(2), |race| {
        let (host, background) = open(ALONE);
        drop(prepare(&host, Majority).unwrap());
        host.drop_transaction();
        let committed = written_at(Seqno(3));
        race.background(background);
        race.role(move || {
            host.store.wait_for_row(0, &committed);
            host.engine.close();
        });
    });
}

#[test]
fn prepare_vs_close() {
    model(Exhaustive, |race| {
        let (host, _) = open(WITH_A_REPLICA);
        let closer = host.clone();
        race.role(move || closer.engine.close());
        race.role(move || match prepare(&host, Majority) {
            Ok(write) => assert_eq!(write.wait(), Err(Ambiguous::Interrupted)),
            Err(PrepareError::Unavailable(Unavailable::Closed)) => {}
            Err(other) => panic!("refused because {other}"),
        });
    });
}

#[test]
fn role_change_vs_writer() {
    model(Exhaustive, |race| {
        let (host, _, mut write) = awaiting_ack();
        race.role(move || host.engine.set_role(0, Role::Replica).unwrap());
        race.role(move || assert_eq!(wait(&mut write), Err(Ambiguous::Interrupted)));
    });
}

/// A promotion goes by the report that follows a seal, so nothing may be written after it.
#[test]
fn seal_vs_commit() {
    model(Preemptions(2), |race| {
        let (host, mut background, mut write) = awaiting_ack();
        let mut replica = Downstream::connect(&host, StreamFlags::empty());
        work_until_idle(&mut background);
        replica.send(Body::SeqnoAck(PREPARED));
        let expected = Expected::of(&host.engine.report(0));
        let background = Rc::new(RefCell::new(background));
        let sealed = Rc::new(RefCell::new(None));
        let published = Rc::new(Cell::new(false));
        race.role({
            let background = Rc::clone(&background);
            move || _ = background.borrow_mut().stepper().step(Instant::now())
        });
        race.role({
            let (host, sealed) = (host.clone(), Rc::clone(&sealed));
            move || {
                let outcomes = host.engine.take_steps(vec![(0, expected, Step::Seal(1))]);
                assert_eq!(outcomes, [Ok(())]);
                let is_committed = host.stored_rows().iter().any(is_the_write);
                sealed.replace(Some((host.engine.report(0), is_committed)));
            }
        });
        race.role({
            let (host, published) = (host.clone(), Rc::clone(&published));
            move || match host.try_publish() {
                Ok(()) => published.set(true),
                Err(Unavailable::NotActive { role, .. }) => assert_eq!(role, Role::Dead),
                Err(other) => panic!("refused because {other}"),
            }
        });
        race.afterwards(move || {
            work_until_idle(&mut background.borrow_mut());
            assert!(host.try_publish().is_err(), "a write follows the seal");
            let (report, was_committed) = sealed.take().unwrap();
            assert!(host.engine.report(0) == report, "the report is out of date");
            let rows = host.stored_rows();
            let commit = rows.iter().find(|row| is_the_write(row));
            assert_eq!(commit.is_some(), was_committed);
            assert_eq!(
                wait(&mut write),
                commit.map(|row| row.seqno).ok_or(Ambiguous::Interrupted)
            );
            let count = usize::from(was_committed) + usize::from(published.get());
            assert_eq!(rows.len(), count);
            drop(replica);
        });
    });
}

fn is_the_write(row: &Row) -> bool {
    *row == written_at(row.seqno)
}
