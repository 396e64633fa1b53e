//! A reader can save and resume from every position of a stream, whatever is written meanwhile.

use proptest::collection::vec;
use proptest::prelude::*;
use seqfeed::{Durability, Edit, Event, Positions, Request, Seqno};

use crate::support::{Checker, TestHost, next, tiny};

#[derive(Clone, Debug)]
enum Step {
    /// A key, and the length of its value unless it is deleted.
    Write(Vec<(u8, Option<usize>)>),
    Purge,
    Read,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let change = (0..8_u8, proptest::option::weighted(0.75, 0..400_usize));
    let step = prop_oneof![
        6 => vec(change, 1..6).prop_map(Step::Write),
        1 => Just(Step::Purge),
        5 => Just(Step::Read),
    ];
    vec(step, 1..30)
}

fn write(host: &TestHost, changes: &[(u8, Option<usize>)]) {
    let value = [host.partition(0).high_seqno().0 as u8; 400];
    let keys = Vec::from_iter(changes.iter().map(|&(key, _)| [key % 2, key]));
    let edits = changes.iter().zip(&keys).map(|(&(_, len), key)| match len {
        Some(len) => Edit::put(key, &value[..len]),
        None => Edit::delete(key),
    });
    host.write(0, &Vec::from_iter(edits), Durability::Synced);
}

proptest! {
    #![proptest_config(crate::config(200))]

    #[test]
    fn a_reader_that_resumes_anywhere_ends_equal_to_the_store(
        steps in steps(),
        prefix in vec(0..2_u8, 0..=1),
        restarts: bool,
    ) {
        let request = |positions| Request::from_positions(positions).key_prefix(prefix.clone());
        let (host, mut background) = TestHost::stepped(tiny(1));
        let (mut stepper, mut checker, mut saved) = (background.stepper(), Checker::default(), Vec::new());
        let mut feed = host.subscribe(request(Positions::new()));
        for step in steps {
            match step {
                Step::Write(changes) => write(&host, &changes),
                Step::Purge => _ = host.engine.purge(0, Seqno::MAX).unwrap(),
                Step::Read => {
                    let Some(event) = next(&mut feed, &mut stepper) else { continue };
                    let is_batch = matches!(event, Event::Batch(_));
                    checker.handle(&mut feed, event);
                    saved.extend(is_batch.then(|| checker.clone()));
                }
            }
        }

        let mut restarted = restarts.then(|| TestHost::stepped_on(host.store.after_crash(), tiny(1)));
        let (host, mut stepper) = match &mut restarted {
            Some((host, background)) => (&*host, background.stepper()),
            None => (&host, stepper),
        };
        let mut expected = host.state();
        expected.retain(|(.., key), _| key.starts_with(&prefix));
        for mut checker in saved {
            let positions = Positions::from_bytes(&checker.positions.to_bytes()).unwrap();
            checker.drain(&mut host.subscribe(request(positions)), &mut stepper);
            prop_assert_eq!(&checker.state, &expected);
            prop_assert_eq!(checker.seqno(0), host.partition(0).high_seqno().0);
        }
    }
}
