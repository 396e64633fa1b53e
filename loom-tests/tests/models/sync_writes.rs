//! Models of a synchronous write on the active copy, against everything that can end it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use loom::sync::atomic::AtomicBool;
use seqfeed_loom::DurabilityLevel::{Majority, MajorityAndPersistOnActive};
use seqfeed_loom::cluster::{Precondition, RoleStep};
use seqfeed_loom::dcp::wire::Body;
use seqfeed_loom::{
    Ambiguous, Background, DurabilityLevel, Edit, PrepareError, Requirement, Role, Seqno,
    SyncWrite, Unavailable,
};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::Message::{Abort, Commit, Prepare};
use crate::support::{
    Downstream, Host, Race, Roles, Row, SMALL_BYTES, WITH_A_REPLICA, model, work_until_idle,
};

const ALONE: &[&str] = &["active"];

/// This is far longer than any model runs, so it passes only when a step is given a later time.
const TIMEOUT: Duration = Duration::from_secs(3600);

const PREPARED: Seqno = Seqno(1);
const RESOLVED: Seqno = Seqno(2);

fn open(nodes: &[&str]) -> (Host, Background) {
    let (host, mut background) = Host::open(&[]);
    host.set_topology(nodes);
    work_until_idle(&mut background);
    (host, background)
}

/// Returns the row that these models write, as it is stored at `seqno`.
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

/// Prepares a write that lacks only the replica's ack, and leaves the engine idle.
fn awaiting_ack() -> (Host, Background, Option<SyncWrite>) {
    let (host, mut background) = open(WITH_A_REPLICA);
    let write = prepare(&host, Majority).unwrap();
    work_until_idle(&mut background);
    (host, background, Some(write))
}

fn wait(write: &mut Option<SyncWrite>) -> Result<Seqno, Ambiguous> {
    write.take().expect("a role runs once").wait()
}

/// Either a commit or an abort is written, and the writer, store and replica agree on which.
#[test]
fn ack_vs_timeout() {
    model(Preemptions(3), |race| {
        let (host, mut background) = open(WITH_A_REPLICA);
        let mut write = Some(prepare(&host, Majority).unwrap());
        let replica = Rc::new(RefCell::new(Downstream::replica(&host)));
        // This atomic is loom's, so that loom tries the ack just before the deadline.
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
            let (rows, resolution) = match outcome.get().unwrap() {
                Ok(RESOLVED) => (vec![written_at(RESOLVED)], Commit(PREPARED)),
                Err(Ambiguous::Timeout) if !acked_in_time.get() => (vec![], Abort(PREPARED)),
                other => panic!("the writer was told {other:?}"),
            };
            assert_eq!(host.stored_rows(), rows);
            let mut replica = replica.borrow_mut();
            replica.read_until_idle();
            let expected = [Prepare(written_at(PREPARED)), resolution];
            assert_eq!(replica.received, expected);
            // So an ack that came too late has nothing to commit.
            assert_eq!(host.partition.info().open_prepares, 0);
        });
    });
}

#[test]
fn ack_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, mut background, mut write) = awaiting_ack();
        let mut replica = Downstream::replica(&host);
        work_until_idle(&mut background);
        race.against_background(host, background, move |_| {
            replica.send(Body::SeqnoAck(PREPARED));
            assert_eq!(wait(&mut write), Ok(RESOLVED));
        });
    });
}

fn prepare_and_persist(race: &mut Race, host: Host, background: Background) {
    race.against_background(host, background, move |host| {
        let write = prepare(host, MajorityAndPersistOnActive).unwrap();
        assert_eq!(write.wait(), Ok(RESOLVED));
        assert!(host.synced_seqno() >= PREPARED);
    });
}

/// The writer thread must wake for the prepare, sync it, and then check it again.
#[test]
fn prepare_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background) = open(ALONE);
        prepare_and_persist(race, host, background);
    });
}

/// The writer thread checks the partition for another reason, and may sync before the prepare is
/// published. It must then sync again.
#[test]
fn prepare_vs_sync() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        host.set_topology(ALONE);
        prepare_and_persist(race, host, background);
    });
}

/// The replica leaves the topology, and the write needs nobody else.
#[test]
fn topology_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background, mut write) = awaiting_ack();
        race.against_background(host, background, move |host| {
            host.set_topology(ALONE);
            assert_eq!(wait(&mut write), Ok(RESOLVED));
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
        race.against_background(host, background, move |host| {
            host.engine.set_role(0, Role::Active).unwrap();
            host.store.wait_for_row(0, &written_at(RESOLVED));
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
                Downstream::replica(&source).send(Body::SeqnoAck(PREPARED));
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
        race.against_background(host, background, move |host| {
            host.store.wait_for_row(0, &committed);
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

/// A promotion relies on the report that follows a seal, so nothing may be written after it.
#[test]
fn seal_vs_commit() {
    model(Preemptions(2), |race| {
        let (host, mut background, mut write) = awaiting_ack();
        let mut replica = Downstream::replica(&host);
        work_until_idle(&mut background);
        replica.send(Body::SeqnoAck(PREPARED));
        let expected = Precondition::of(&host.engine.report(0));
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
                let outcomes = host
                    .engine
                    .take_steps(vec![(0, expected, RoleStep::Seal(1))]);
                assert_eq!(outcomes, [Ok(())]);
                let is_committed = host.stored_rows().iter().any(is_prepared_write);
                sealed.replace(Some((host.engine.report(0), is_committed)));
            }
        });
        race.role({
            let (host, published) = (host.clone(), Rc::clone(&published));
            move || published.set(host.publish_unless_dead())
        });
        race.afterwards(move || {
            work_until_idle(&mut background.borrow_mut());
            assert!(!host.publish_unless_dead(), "a write follows the seal");
            let (report, was_committed) = sealed.take().unwrap();
            assert!(host.engine.report(0) == report, "the report is out of date");
            let rows = host.stored_rows();
            let commit = rows.iter().find(|row| is_prepared_write(row));
            assert_eq!(commit.is_some(), was_committed);
            let outcome = commit.map(|row| row.seqno).ok_or(Ambiguous::Interrupted);
            assert_eq!(wait(&mut write), outcome);
            let count = usize::from(was_committed) + usize::from(published.get());
            assert_eq!(rows.len(), count);
            drop(replica);
        });
    });
}

fn is_prepared_write(row: &Row) -> bool {
    *row == written_at(row.seqno)
}
